// Functions for stacks that are built word by word. A label that starts with `in_` is a return address.
.macro function name
.p2align 4
\name: .cfi_startproc
.endm

function root
    .cfi_undefined x30
    bl plain
in_root: brk 0
    .cfi_endproc

// As gcc lays it out, with the frame record at the bottom.
function plain
    hint 25 // paciasp
    .cfi_negate_ra_state
    stp x29, x30, [sp, -32]!
    .cfi_def_cfa_offset 32
    .cfi_offset x29, -32
    .cfi_offset x30, -24
    mov x29, sp
    bl leaf
in_plain: brk 0
    .cfi_endproc

function leaf
    ret
    .cfi_endproc

function by_x19
    .cfi_def_cfa x19, 16
    .cfi_offset x30, -8
    bl leaf
in_by_x19: brk 0
    .cfi_endproc

function by_scratch
    .cfi_def_cfa x9, 16
    .cfi_offset x30, -8
    bl leaf
in_by_scratch: brk 0
    .cfi_endproc

.p2align 4
realigned:
    mov sp, x9
    ldp x29, x30, [sp], 16
    ret

// As gcc lays it out: the frame record, and above it one vector. The CFA is sp + 8 * VG + 16.
function with_vector
    .cfi_escape 0x0f, 10, 0x8f, 0, 0x92, 46, 0, 0x38, 0x1e, 0x23, 16, 0x22
    .cfi_escape 0x10, 29, 2, 0x8f, 0
    .cfi_escape 0x10, 30, 2, 0x8f, 8
    bl leaf
in_with_vector: brk 0
    .cfi_endproc

function clone
    svc 0
after_clone:
    cmp x0, 0
    b.eq 1f
    ret
1:  brk 0
    .cfi_endproc

function fiber_start
    .cfi_undefined x30
    mov x0, x19
    brk 0
    .cfi_endproc

.p2align 4
    nop
sigreturn:
    mov x8, 139
    svc 0

.p2align 4
plt:
    stp x16, x30, [sp, -16]!
plt_pushed:
    adrp x16, plt
    ldr x17, [x16, 8]
    add x16, x16, 8
    br x17

no_tables:
    stp x29, x30, [sp, -48]!
    bl leaf
in_no_tables:
    ldp x29, x30, [sp], 48
    ret
