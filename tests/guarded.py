"""Programs for the daemon's tests to learn."""

import hashlib

from tests.programs import build
from tests.support import compile_c

# Its arguments: CPU seconds, and the rounds in 100 in which it also reads libc's data.
SERVICE = r"""
WALK(checksum) WALK(parse)
static char table[1 << 12];
int main(int argc, char **argv) {
    char *buffer = calloc(1, 1 << 16);
    int odd = argc > 2 ? atoi(argv[2]) : 0, round = 0;
    FOR(argc > 1 ? atof(argv[1]) : 0.3) {
        parse(table, sizeof table), checksum(buffer, 1 << 16);
        if (round++ % 100 < odd) checksum((char *)stdin, 128);
    }
    return 0;
}
"""

# With an argument, it also takes new memory at every round, and gives it back.
GROWING = r"""
WALK(checksum)
int main(int argc, char **argv) {
    static char table[1 << 12];
    FOR(argc > 1 ? atof(argv[1]) : 0.3) {
        checksum(table, sizeof table);
        size_t size = argc > 1 ? 1 << 18 : 0;
        volatile char *block = mmap(0, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (size_t at = 0; at < size; at += 4096) block[at] = 1;
        munmap((char *)block, 1 << 18);
    }
    return 0;
}
"""

# Maps a page of its own file as code, from a memfd. It runs none of it.
FROM_MEMFD = r"""
int main(int argc, char **argv) {
    char page[4096] = {0};
    int fd = memfd_create("page", 0);
    if (write(fd, page, sizeof page) < 0) return 1;
    if (mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0) == MAP_FAILED) return 1;
    FOR(0.02);
    if (argc > 1) sleep(atoi(argv[1]));
    return 0;
}
"""

# Runs a program so many times, one after another.
REPEAT = r"""
int main(int argc, char **argv) {
    for (int left = atoi(argv[1]); left; left--) {
        if (!vfork()) execv(argv[2], argv + 2), _exit(1);
        wait(0);
    }
    return 0;
}
"""


def service(folder, edition=1, *flags, name="service"):
    """Replaces any earlier edition as a package manager would, by renaming."""
    source = f"{SERVICE} int edition = {edition};"
    return build(folder, source, *flags, name=".draft").replace(folder / name)


def library(folder, edition=1, name="libextra.so"):
    return compile_c(
        f"int edition(void) {{ return {edition}; }}", folder / ".draft", "-shared", "-fPIC"
    ).replace(folder / name)


def package(dpkg, file, name="sample"):
    """Record a file in a dpkg database of the test's own."""
    (dpkg / "info").mkdir(parents=True, exist_ok=True)
    line = f"{hashlib.md5(file.read_bytes()).hexdigest()}  {str(file)[1:]}\n"
    (dpkg / "info" / f"{name}.md5sums").write_text(line)
