// Parses, matches and sorts on two goroutines, for about as many seconds as the argument says.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"sort"
	"strconv"
	"sync"
)

type row struct {
	Name string
	Tags []float64
}

func work(rounds int) {
	digits := regexp.MustCompile(`\d+`)
	for round := 0; round < rounds; round++ {
		var rows []row
		for n := 0; n < 3000; n++ {
			rows = append(rows, row{fmt.Sprint("row ", n*7919%1000), []float64{float64(n) / 3}})
		}
		text, _ := json.Marshal(rows)
		if err := json.Unmarshal(text, &rows); err != nil {
			panic(err)
		}
		sort.Slice(rows, func(a, b int) bool { return rows[a].Name < rows[b].Name })
		digits.FindAll(text, -1)
	}
}

func main() {
	scale, _ := strconv.Atoi(os.Args[1])
	var group sync.WaitGroup
	for worker := 0; worker < 2; worker++ {
		group.Add(1)
		go func() {
			defer group.Done()
			work(scale * 40)
		}()
	}
	group.Wait()
}
