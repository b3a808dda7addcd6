// A Go program's tables in a few KiB, as the smallest real one is too large to fuzz. RECENT makes them Go 1.20's.
#if RECENT
#define MAGIC 0xfffffff1
#else
#define MAGIC 0xfffffff0
#endif

.macro function name, flags
    .text
1:  .rept 8
    nop
    .endr
    .section .rodata, "a"
    .subsection 1
2:  .asciz "\name"
    .subsection 3
    .long 1b - _start, 3f - index
    .subsection 5
3:  .long 1b - _start, 2b - names, 0, 0, sizes - values, in_file - values, lines - values, 3, 0
    .fill RECENT, 4, 1
    .byte 0, \flags, 0, 4
    .long 0, 0, inlined - values, -1, -1, -1, 0
.endm

    .text
    .globl _start
_start:
    .section .rodata, "a"
table:
    .long MAGIC
    .byte 0, 0, QUANTUM, 8
    .quad (index_end - index) / 8, 1, _start
    .quad names - table, units - table, files - table, values - table, index - table
names:
    .subsection 2
units:
    .long 0
files:
    .asciz "main.go"
values:
    .byte 0
sizes:
    .byte 2, 2, 32, 6, 0
in_file:
    .byte 2, 8, 0
lines:
    .byte 20, 4, 2, 4, 0
inlined:
    .byte 0, 3, 2, 2, 1, 3, 0
index:

    function main.main, 0
    function runtime.goexit, 5
    function runtime.execute, 0
    function runtime.cgocallbackg, 0
    function runtime.sigpanic, 0
    function crosscall2, 4
    function _rt0_amd64, 4
    .irp name, systemstack, mcall, morestack, gogo, asmcgocall, cgocallback, nanotime1, clone
    function runtime.\name, 6
    .endr
    .irp name, asyncPreempt, sigtramp, sigreturn
    function runtime.\name, 4
    .endr

    .text
text_end:
    .section .rodata, "a"
    .subsection 4
index_end:
    .long text_end - _start, 0
    .subsection 6
table_end:
inline_tree:
    .long 0, 0, 1, 0, 1

    .section .noptrdata, "aw"
    .balign 8
    .quad table, names, 1, 1, units, 1, 1, files, 1, 1, values, 1, 1
    .quad index, table_end - index, table_end - index, index, 0, 0, 0, _start, text_end, _start
    .fill 15, 8, 0
    .quad inline_tree, 0, inline_tree
