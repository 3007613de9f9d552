/* This file defines the functions that a new glibc's headers call by names that glibc 2.28 lacks.
 *
 * Each library has its own hidden copy, so that it loads in a container that is older than the
 * machine that built it. CMakeLists.txt deals with the functions that moved into libc.
 */
#include <stdarg.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#if __GLIBC__ == 2 && __GLIBC_MINOR__ >= 33
/* On x86-64 and aarch64, the kernel's structure is glibc's. */
int fstat(int fd, struct stat *out) { return (int)syscall(SYS_fstat, fd, out); }
#endif

#if __GLIBC__ == 2 && __GLIBC_MINOR__ >= 38
/* The C23 versions differ only in that they read the prefix "0b". */
unsigned long long c99_strtoull(const char *, char **, int) __asm__("strtoull");
int c99_vsscanf(const char *, const char *, va_list) __asm__("__isoc99_vsscanf");

unsigned long long __isoc23_strtoull(const char *text, char **end, int base) {
    return c99_strtoull(text, end, base);
}

int __isoc23_sscanf(const char *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int count = c99_vsscanf(text, format, arguments);
    va_end(arguments);
    return count;
}
#endif
