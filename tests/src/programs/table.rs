//! How each small program is built.

use super::Program;
use crate::machine::Arch::X86_64;

pub const ALL: &[Program] = &[
    Program::new("chain", "$CC chain.c -o $OUT"),
    Program::new("chain-static", "$CC -static chain.c -o $OUT"),
    Program::new("chain-32-bit", "$CC -m32 -static -idirafter /usr/include/x86_64-linux-gnu chain.c -o $OUT")
        .only(X86_64),
    Program::new("chain-mold", "$CC -fuse-ld=mold chain.c -o $OUT").tools(&["gcc", "mold"]).host_only(),
    Program::new("go-1.19-stripped", "sh go/build.sh 1.19 pure -ldflags='-s -w'").tools(&["go"]),
    Program::new("go-1.26-stripped", "sh go/build.sh 1.26 pure -ldflags='-s -w'").tools(&["go"]).host_only(),
    Program::new("go-1.19-cgo-pie", "sh go/build.sh 1.19 cgo -buildmode=pie").tools(&["go", "gcc"]).host_only(),
    Program::new("go-1.26-cgo", "sh go/build.sh 1.26 cgo").tools(&["go", "gcc"]),
];
