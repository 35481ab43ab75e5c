// Load for the benchmark, light enough to share two cores with a broker.
//
// It speaks through franz-go's protocol package and handles whole batches in reused buffers.
// A full client spends more CPU on each record than a broker does, and would hide it.
//
//	load produce|fetch -address HOST:PORT -topic NAME ...   prints one JSON object
//	load delay -upstream HOST:PORT -delay 50ms              prints its own address, then proxies
package main

import (
	"encoding/json"
	"flag"
	"log"
	"os"
	"sync"
	"syscall"
	"time"
)

// target is a topic on a single broker. Connection i serves every partition p where
// p % connections == i.
type target struct {
	address, topic          string
	partitions, connections int
}

// tally counts whole record batches, as the log stores them.
type tally struct {
	Bytes   int64 `json:"bytes"`
	Records int64 `json:"records"`
}

func main() {
	log.SetFlags(0)
	commands := map[string]func(*flag.FlagSet, []string){"produce": produce, "fetch": fetch, "delay": delay}
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		log.Fatal("usage: load produce|fetch|delay [FLAGS]")
	}
	commands[os.Args[1]](flag.NewFlagSet(os.Args[1], flag.ExitOnError), os.Args[2:])
}

func targetFlags(flags *flag.FlagSet) *target {
	t := &target{}
	flags.StringVar(&t.address, "address", "", "the broker's HOST:PORT")
	flags.StringVar(&t.topic, "topic", "", "an existing topic")
	flags.IntVar(&t.partitions, "partitions", 1, "how many partitions it has")
	flags.IntVar(&t.connections, "connections", 4, "at most one for each partition")
	return t
}

// measure runs work once for each connection, all at once, and prints the totals.
func (t *target) measure(work func(c *connection, partitions []int32) tally) {
	shares := make([][]int32, min(t.connections, t.partitions))
	for partition := range t.partitions {
		shares[partition%len(shares)] = append(shares[partition%len(shares)], int32(partition))
	}
	tallies := make([]tally, len(shares))
	var running sync.WaitGroup
	began, cpuBefore := time.Now(), cpuSeconds()
	for i, share := range shares {
		running.Go(func() { tallies[i] = work(dial(t.address), share) })
	}
	running.Wait()

	result := struct {
		tally
		Seconds    float64 `json:"seconds"`
		CPUSeconds float64 `json:"cpu_seconds"`
	}{Seconds: time.Since(began).Seconds(), CPUSeconds: cpuSeconds() - cpuBefore}
	for _, part := range tallies {
		result.Bytes += part.Bytes
		result.Records += part.Records
	}
	check(json.NewEncoder(os.Stdout).Encode(result))
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

// check ends the run at the first error: a figure that includes retries would mislead.
func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
