package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func writeLines(address, topic string, transactionalID []string) error {
	ctx := context.Background()
	options := []kgo.Opt{kgo.SeedBrokers(address), kgo.DefaultProduceTopic(topic),
		kgo.RecordPartitioner(kgo.ManualPartitioner())}
	if len(transactionalID) > 0 {
		options = append(options, kgo.TransactionalID(transactionalID[0]))
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()

	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		words := strings.Fields(lines.Text())
		var records []*kgo.Record
		for _, word := range words[1:] {
			number, value, _ := strings.Cut(word, ":")
			partition, err := strconv.Atoi(number)
			if err != nil {
				return err
			}
			records = append(records, &kgo.Record{Partition: int32(partition), Value: []byte(value)})
		}
		if err := send(ctx, client, words[0], records); err != nil {
			return err
		}
		fmt.Println("done")
	}
	return lines.Err()
}

func send(ctx context.Context, client *kgo.Client, ending string, records []*kgo.Record) error {
	if ending == "flush" {
		return client.ProduceSync(ctx, records...).FirstErr()
	}
	if err := client.BeginTransaction(); err != nil {
		return err
	}
	if err := client.ProduceSync(ctx, records...).FirstErr(); err != nil {
		return err
	}
	return client.EndTransaction(ctx, ending == "commit")
}

func join(address, topic, variant, group string) error {
	options := []kgo.Opt{kgo.SeedBrokers(address), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.HeartbeatInterval(300 * time.Millisecond),
		kgo.AutoCommitInterval(200 * time.Millisecond), kgo.FetchMaxWait(500 * time.Millisecond)}
	if variant == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()

	ctx, stop := context.WithCancel(context.Background())
	go func() {
		io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	for {
		fetches := client.PollFetches(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err := fetches.Err(); err != nil {
			return err
		}
		for record := range fetches.RecordsAll() {
			fmt.Println(record.Partition, record.Offset, string(record.Value))
		}
	}
}
