// Scenarios whose stacks are known by construction. Usage: scenarios NAME MILLISECONDS.
package main

import (
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"
)

var scenarios = map[string]func(){
	"calls":      calls,
	"recursion":  recursion,
	"clock":      clock,
	"system":     system,
	"growth":     growth,
	"signals":    signals,
	"fault":      fault,
	"neighbours": neighbours,
	"service":    service,
}

var sink uint64

// Repeats a scenario, each round of which takes some milliseconds, until the CPU time is used up.
func main() {
	scenario := scenarios[os.Args[1]]
	budget, err := strconv.Atoi(os.Args[2])
	if err != nil {
		panic(err)
	}
	for cpuTime() < time.Duration(budget)*time.Millisecond {
		scenario()
	}
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		panic(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

//go:noinline
func spin(rounds int) {
	value := sink
	for i := 0; i < rounds; i++ {
		value = value*6364136223846793005 + 1
	}
	sink = value
}

// Short calls, so that many samples fall in prologues and epilogues.
//
//go:noinline
func calls() {
	for i := 0; i < 500_000; i++ {
		inlined(i)
	}
}

func inlined(i int) { outer(i) }

//go:noinline
func outer(i int) {
	var large [600]uint64
	large[i%600] = sink
	spin(8)
	sink += large[i%7]
}

//go:noinline
func recursion() { descend(2000, 10_000_000) }

//go:noinline
func descend(depth, rounds int) {
	if depth == 1 {
		spin(rounds)
		return
	}
	descend(depth-1, rounds)
}

// The runtime calls the vDSO on the thread's own stack.
//
//go:noinline
func clock() {
	start := time.Now()
	for i := 0; i < 50_000; i++ {
		sink += uint64(time.Now().Unix()) + uint64(time.Since(start))
	}
}

// ReadMemStats works on the system stack.
//
//go:noinline
func system() {
	var stats runtime.MemStats
	for i := 0; i < 1000; i++ {
		runtime.ReadMemStats(&stats)
	}
}

// Each new goroutine outgrows its stack many times over.
//
//go:noinline
func growth() {
	done := make(chan bool)
	go grow(done)
	<-done
}

//go:noinline
func grow(done chan bool) {
	descend(10_000, 0)
	done <- true
}

// The runtime handles SIGURG on its signal stack, and otherwise ignores it.
//
//go:noinline
func signals() {
	runtime.LockOSThread()
	pid, tid := syscall.Getpid(), syscall.Gettid()
	for i := 0; i < 2000; i++ {
		_ = syscall.Tgkill(pid, tid, syscall.SIGURG)
	}
}

// The deferred call runs on top of the frame that faulted.
//
//go:noinline
func fault() {
	defer rescue()
	sink = load(nil)
}

//go:noinline
func load(pointer *uint64) uint64 { return *pointer }

//go:noinline
func rescue() {
	_ = recover()
	spin(10_000_000)
}

// Goroutines with adjacent stacks take turns, by choice and by preemption.
//
//go:noinline
func neighbours() {
	var group sync.WaitGroup
	for i := 0; i < 8; i++ {
		group.Add(2)
		go left(&group)
		go right(&group)
	}
	runtime.GC()
	group.Wait()
}

//go:noinline
func left(group *sync.WaitGroup) {
	leftWork()
	group.Done()
}

//go:noinline
func leftWork() { spin(3_000_000) }

//go:noinline
func right(group *sync.WaitGroup) {
	for i := 0; i < 100; i++ {
		spin(30_000)
		runtime.Gosched()
	}
	group.Done()
}
