"""Write `base/` and `adapter/` beside this file, with transformers and PEFT.

The weights are random: the pair shows the file formats and says nothing sensible.
Needs the packages in bench/requirements.txt.
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
UPDATE_SHARE = 0.1


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
    )
    base = LlamaForCausalLM(config).to(torch.bfloat16)
    base.save_pretrained(HERE / "base")
    (HERE / "base" / "generation_config.json").unlink()

    lora = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, lora)
    # PEFT starts B at zero, which would make the fusion a plain copy.
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            b = layer.lora_B["default"].weight.data.normal_()
            wanted = UPDATE_SHARE * layer.base_layer.weight.float().norm()
            b *= wanted / layer.get_delta_weight("default").detach().norm()
    # PEFT holds the targets as a set, whose order would change the file from run to run.
    lora.target_modules = sorted(lora.target_modules)
    model.save_pretrained(HERE / "adapter")
    (HERE / "adapter" / "README.md").unlink()


if __name__ == "__main__":
    main()
