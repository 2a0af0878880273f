/* STREAM's triad: prints the bytes a second that one process moves. Usage: triad BYTES SECONDS */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    size_t length = atol(argv[1]) / 24;
    double *a = mmap(0, 24 * length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(a, 24 * length, MADV_HUGEPAGE); /* As NumPy does. */
    double *b = a + length, *c = b + length;
    for (size_t at = 0; at < 3 * length; at++) a[at] = 1;

    long passes = 0;
    double start = now(), elapsed;
    do {
        for (size_t at = 0; at < length; at++) a[at] = b[at] + 3 * c[at];
        __asm__ volatile("" ::: "memory");
        passes++;
    } while ((elapsed = now() - start) < atof(argv[2]));
    printf("%f\n", 24.0 * length * passes / elapsed);
}
