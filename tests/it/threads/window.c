// Preloaded into a test, this forces open the window in which MLX makes a stream, and ends the
// process if any thread looks up a stream's encoder during it. That overlap is the race which
// otherwise crashes about one run in fifty.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAKE "_ZN3mlx4core24new_thread_unsafe_streamENS0_6DeviceE"
#define LOOK_UP "_ZN3mlx4core3cpu19get_command_encoderENS0_6StreamE"

typedef struct {
  int type, index;
} Device;

typedef struct {
  int index;
  Device device;
} Stream;

static atomic_int making, looked_up;

Stream make(Device device) __asm__(MAKE);
Stream make(Device device) {
  Stream (*real)(Device) = dlsym(RTLD_NEXT, MAKE);
  making++;
  usleep(20000);
  Stream stream = real(device);
  making--;
  // The test counts these lines, to know that both functions were really intercepted.
  FILE* log = fopen(getenv("STREAM_LOG"), "a");
  fprintf(log, "%d\n", looked_up);
  fclose(log);
  return stream;
}

void* look_up(Stream stream) __asm__(LOOK_UP);
void* look_up(Stream stream) {
  void* (*real)(Stream) = dlsym(RTLD_NEXT, LOOK_UP);
  looked_up++;
  if (making > 0) {
    fputs("a stream was made while another thread evaluated\n", stderr);
    _exit(3);
  }
  return real(stream);
}
