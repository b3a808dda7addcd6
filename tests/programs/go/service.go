package main

// What a server does all day: goroutines, channels, locks, timers, system calls and garbage.

import (
	"os"
	"sort"
	"strconv"
	"strings"
	"sync"
	"time"
)

type node struct {
	name        string
	left, right *node
}

var cache = struct {
	sync.Mutex
	trees map[int]*node
}{trees: map[int]*node{}}

func service() {
	log, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		panic(err)
	}
	defer log.Close()
	replies := make(chan string)
	const requests = 200
	for id := 0; id < requests; id++ {
		go handle(id, replies)
	}
	for id := 0; id < requests; id++ {
		select {
		case reply := <-replies:
			_, _ = log.WriteString(reply)
		case <-time.After(time.Minute):
		}
	}
}

func handle(id int, replies chan<- string) {
	tree := build(7)
	cache.Lock()
	cache.trees[id] = tree
	cache.Unlock()
	names := tree.names(nil)
	sort.Slice(names, func(a, b int) bool { return names[a] < names[b] })
	replies <- strings.Join(names, ",")
}

func build(depth int) *node {
	if depth == 0 {
		return nil
	}
	return &node{strconv.FormatInt(time.Now().UnixNano(), 36), build(depth - 1), build(depth - 1)}
}

func (tree *node) names(names []string) []string {
	if tree == nil {
		return names
	}
	return tree.right.names(append(tree.left.names(names), tree.name))
}
