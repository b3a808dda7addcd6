# Functions for stacks that are built word by word. A label that starts with `in_` is a return address.
.macro function name
.p2align 4
\name: .cfi_startproc
.endm

function root
    .cfi_undefined rip
    call plain
in_root: hlt
    .cfi_endproc

function plain
    sub $8, %rsp
    .cfi_def_cfa_offset 16
    call leaf
in_plain: hlt
    .cfi_endproc

function leaf
    ret
    .cfi_endproc

function framed
    .cfi_def_cfa rbp, 16
    .cfi_offset rbp, -16
    call leaf
in_framed: hlt
    .cfi_endproc

function by_rbx
    .cfi_def_cfa rbx, 8
    call leaf
in_by_rbx: hlt
    .cfi_endproc

function saves_rbx
    .cfi_def_cfa_offset 16
    .cfi_offset rbx, -16
    hlt
    .cfi_endproc

function by_scratch
    .cfi_def_cfa r10, 8
    call leaf
in_by_scratch: hlt
    .cfi_endproc

function helper
    call leaf
writes_r11:
    imul %r10, %r11
    ret
    call leaf
writes_r10:
    mulx %rax, %r10, %r11
    ret
    .cfi_endproc

# It has no tables, and is too long for a scan that does not skip ahead.
.p2align 4
    push %rbx
    mov %rsp, %rbx
    and $-4096, %rsp
realigned:
    vaddpd %ymm0, %ymm1, %ymm2
    call leaf
in_realigned:
    jz 1f
    .fill 4200, 1, 0x90
1:  mov %rbx, %rsp
    pop %rbx
    ret

# As in LuaJIT, one row covers the entry point, the bytecodes and a frameless helper.
function interpreter
    .cfi_escape 0x0e, 0x50, 0x86, 2, 0x83, 3, 0x8f, 4, 0x8e, 5
    push %rbp
    push %rbx
entering:
    push %r15
    push %r14
    sub $40, %rsp
    call frameless
in_interpreter:
    jmp *(%r14, %rbp, 8)
frameless:
    subsd %xmm1, %xmm0
    ret
    .cfi_endproc

# The CFA is rsp plus the byte that follows the instruction.
function by_constant
    .cfi_escape 0x0f, 7, 0x80, 1, 0x94, 1, 0x77, 0, 0x22
    hlt
    .byte 24
    .cfi_endproc

function endless_expression
    .cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff
    hlt
    .cfi_endproc

function unknown_opcode
    .cfi_escape 0x3f
    hlt
    .cfi_endproc

# Climbs for ever without reading the stack.
function treadmill
    .cfi_escape 0x16, 16, 2, 0x80, 0
    call leaf
in_treadmill: hlt
    .cfi_endproc

.p2align 4
no_tables: jmp *%rax
not_after_call: hlt

.p2align 4
sigreturn:
    mov $15, %rax
    syscall

.p2align 4
clone:
    syscall
after_clone:
    test %rax, %rax
    jl 1f
    jz 1f
    ret
1:  hlt

function fiber_start
    mov %rbx, %rsp
    mov (%rsp), %rdi
    test %rdi, %rdi
    hlt
    .cfi_endproc
