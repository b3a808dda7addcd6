package main

// #cgo CFLAGS: -O2 -fomit-frame-pointer
// void c_outer(void);
// void c_call_back(int depth);
// void c_start_thread(void);
// void c_nothing(void);
import "C"

func init() {
	scenarios["cgo"] = intoC
	scenarios["callback"] = throughC
	scenarios["thread"] = fromCThread
	scenarios["crossings"] = crossings
}

//go:noinline
func intoC() { C.c_outer() }

//go:noinline
func throughC() { C.c_call_back(2) }

//go:noinline
func fromCThread() { C.c_start_thread() }

// Nothing but stack switches.
//
//go:noinline
func crossings() {
	for i := 0; i < 10_000; i++ {
		C.c_nothing()
		C.c_call_back(0)
	}
}

//export calledBack
func calledBack(depth C.int) {
	switch depth {
	case 2:
		C.c_call_back(1)
	case 1:
		spin(5_000_000)
		C.c_outer()
	}
}
