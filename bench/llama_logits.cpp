// llama_logits MODEL ADAPTER SCALE OUTPUT TEXT...
//
// Runs the texts in llama.cpp as separate sequences of one batch, on one thread, and writes the f32
// logits that follow each token but a text's last. An empty ADAPTER means none. For one text these
// are the logits of `llama-results`.
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string_view>

constexpr int kMostTokens = 512, kFirstText = 5;

void require(bool holds, const char* action) {
  if (!holds) {
    std::fprintf(stderr, "could not %s\n", action);
    std::exit(1);
  }
}

int main(int count, char** arguments) {
  require(count > kFirstText, "find the arguments MODEL ADAPTER SCALE OUTPUT TEXT...");
  llama_backend_init();
  llama_model_params on_cpu = llama_model_default_params();
  on_cpu.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(arguments[1], on_cpu);
  require(model, "load the model");
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = kMostTokens;
  settings.n_seq_max = count - kFirstText;
  settings.kv_unified = true;
  settings.n_threads = settings.n_threads_batch = 1;
  llama_context* context = llama_init_from_model(model, settings);
  require(context, "make a context");
  if (*arguments[2]) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model, arguments[2]);
    float scale = std::strtof(arguments[3], nullptr);
    require(adapter && !llama_set_adapters_lora(context, &adapter, 1, &scale), "load the adapter");
  }

  const llama_vocab* vocabulary = llama_model_get_vocab(model);
  llama_batch batch = llama_batch_init(kMostTokens, 0, 1);
  for (int index = kFirstText; index < count; ++index) {
    const std::string_view text = arguments[index];
    int& at = batch.n_tokens;
    const int tokens = llama_tokenize(vocabulary, text.data(), text.size(), batch.token + at,
                                      kMostTokens - at, true, false);
    require(tokens > 0, "tokenize a text");
    for (int position = 0; position + 1 < tokens; ++position, ++at) {
      batch.pos[at] = position;
      batch.n_seq_id[at] = 1;
      batch.seq_id[at][0] = index - kFirstText;
      batch.logits[at] = true;
    }
  }
  require(!llama_decode(context, batch), "run the texts");
  std::ofstream output(arguments[4], std::ios::binary);
  output.write(reinterpret_cast<const char*>(llama_get_logits(context)),
               sizeof(float) * llama_vocab_n_tokens(vocabulary) * batch.n_tokens);
  require(output.flush().good(), "write the logits");
}
