#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "standin.h"

static int log_file = -1;

// On first use, as the process may be a fork of one that had no log.
static void open_log(void) {
  if (getenv("STANDIN_LOG")) log_file = open(getenv("STANDIN_LOG"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
}

// One write for each line, so that threads and processes can share the file.
void record(const char* event, int gpu, size_t bytes) {
  static pthread_once_t opened = PTHREAD_ONCE_INIT;
  pthread_once(&opened, open_log);
  if (log_file < 0) return;
  char line[128];
  if (write(log_file, line, snprintf(line, sizeof line, "%s\t%d\t%zu\n", event, gpu, bytes)) < 0) abort();
}
