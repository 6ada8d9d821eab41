/* NCCL links CUDA's runtime statically, so no library can take its place. Instead, each of the runtime's
 * functions gets a jump to its double, in this process's memory. NCCL's own code stays as it is. */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpus.h"

/* x86-64 code. No argument is passed in %r11. */
struct __attribute__((packed)) jump {
    char move_to_r11[2];
    void *target;
    char jump_to_r11[3];
};

static void write_jump(char *function, void *target)
{
    struct jump jump = {"\x49\xbb", target, "\x41\xff\xe3"};
    size_t offset_in_page = (uintptr_t)function % getpagesize();
    if (mprotect(function - offset_in_page, offset_in_page + sizeof jump, PROT_READ | PROT_WRITE | PROT_EXEC))
        err(1, "cannot write to CUDA's runtime");
    memcpy(function, &jump, sizeof jump);
}

static bool is_runtime_function(const Elf64_Sym *symbol, const char *name)
{
    return ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_size >= sizeof(struct jump) &&
           strncmp(name, "cuda", 4) == 0 && isupper(name[4]);
}

static const char *map_file(const char *path)
{
    int fd = open(path, O_RDONLY);
    const char *file = mmap(NULL, lseek(fd, 0, SEEK_END), PROT_READ, MAP_PRIVATE, fd, 0);
    if (file == MAP_FAILED)
        err(1, "%s", path);
    close(fd);
    return file;
}

/* `nccl` is a handle from dlopen. The runtime's functions are not exported, but the file's full symbol
 * table names them. */
void redirect_cuda_runtime(void *nccl)
{
    struct link_map *loaded;
    dlinfo(nccl, RTLD_DI_LINKMAP, &loaded);
    const char *file = map_file(loaded->l_name);
    const Elf64_Ehdr *header = (const void *)file;
    const Elf64_Shdr *sections = (const void *)(file + header->e_shoff);

    int redirected = 0;
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (section->sh_type != SHT_SYMTAB)
            continue;
        const Elf64_Sym *symbols = (const void *)(file + section->sh_offset);
        const char *names = file + sections[section->sh_link].sh_offset;
        for (size_t n = 0; n < section->sh_size / sizeof *symbols; n++) {
            const char *name = names + symbols[n].st_name;
            if (is_runtime_function(&symbols[n], name)) {
                write_jump((char *)loaded->l_addr + symbols[n].st_value, cuda_double(name));
                redirected++;
            }
        }
    }
    if (!redirected)
        errx(1, "%s has no symbols of CUDA's runtime; use NVIDIA's wheel", loaded->l_name);
}
