"""Make a stand-in for a static MLX out of a shared one, on x86_64 Linux.

Usage: static_mlx.py SHARED_TREE STATIC_TREE

No static MLX is published, and building one takes longer than all of CI. To the linker this archive
is like a real one: its members define every function that MLX exports, so a second definition
collides, and a member that comes too early on the command line is left out. Each function only
jumps to the real one, which is loaded privately when the program starts.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

MEMBERS = 64
RTLD_LAZY = 1
BINDINGS = {"T": ".globl", "W": ".weak"}


def functions(library: Path) -> list[tuple[str, str]]:
    """Each exported function's binding and name."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    symbols = [line.split()[1:] for line in listing.splitlines()]
    return [(BINDINGS[kind], name) for kind, name in symbols if kind in BINDINGS and "3mlx" in name]


def member(library: Path, names: list[tuple[str, str]]) -> str:
    """Assembly that defines the functions, and finds the real ones before other code runs."""
    lines = [
        '.section .note.GNU-stack,"",@progbits',
        '.section .init_array.00101,"aw"; .balign 8; .quad bind',
        f'.section .rodata; path: .asciz "{library}"',
        f".text; bind: push %rbx; lea path(%rip), %rdi; mov ${RTLD_LAZY}, %esi",
        "call dlopen@PLT; mov %rax, %rbx",
    ]
    for index in range(len(names)):
        lines.append(f"mov %rbx, %rdi; lea name{index}(%rip), %rsi; call dlsym@PLT")
        lines.append(f"mov %rax, real{index}(%rip)")
    lines.append("pop %rbx; ret")
    for index, (binding, name) in enumerate(names):
        lines.append(f".text; {binding} {name}; .type {name}, @function")
        lines.append(f"{name}: jmp *real{index}(%rip)")
        lines.append(f'.section .rodata; name{index}: .asciz "{name}"')
        lines.append(f".lcomm real{index}, 8")
    return "\n".join(lines) + "\n"


def main() -> None:
    shared, static = (Path(argument).resolve() for argument in sys.argv[1:])
    library = shared / "lib" / "libmlx.so"
    (static / "lib").mkdir(parents=True)
    (static / "include").symlink_to(shared / "include")
    names = functions(library)
    with tempfile.TemporaryDirectory() as folder:
        objects = [Path(folder, f"{number}.o") for number in range(MEMBERS)]
        for number, path in enumerate(objects):
            source = member(library, names[number::MEMBERS])
            subprocess.run(["as", "-o", path], input=source, text=True, check=True)
        subprocess.run(["ar", "rcs", static / "lib" / "libmlx.a", *objects], check=True)


if __name__ == "__main__":
    main()
