// Sarama, behind the commands of test_groups.py and test_group_tools.py.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"
)

func main() {
	if len(os.Args) < 4 {
		log.Fatal("usage: sarama write|join|lag ADDRESS TOPIC ...")
	}
	sarama.Logger = log.Default()
	command, brokers, topic, rest := os.Args[1], os.Args[2:3], os.Args[3], os.Args[4:]
	config := sarama.NewConfig()
	if len(rest) > 0 && rest[0] == "newest" {
		config.Version = sarama.MaxVersion
	}
	err := fmt.Errorf("unknown command %q", command)
	switch command {
	case "write":
		err = write(config, brokers, topic, rest[1:])
	case "join":
		err = join(config, brokers, topic, rest[1])
	case "lag":
		err = printLag(config, brokers, topic)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func write(config *sarama.Config, brokers []string, topic string, transactionalID []string) error {
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = sarama.NewManualPartitioner
	if len(transactionalID) > 0 {
		config.Producer.Transaction.ID = transactionalID[0]
		config.Producer.Idempotent = true
		config.Producer.RequiredAcks = sarama.WaitForAll
		config.Net.MaxOpenRequests = 1
	}
	producer, err := sarama.NewSyncProducer(brokers, config)
	if err != nil {
		return err
	}
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		words := strings.Fields(lines.Text())
		var messages []*sarama.ProducerMessage
		for _, word := range words[1:] {
			number, value, _ := strings.Cut(word, ":")
			partition, err := strconv.Atoi(number)
			if err != nil {
				return err
			}
			messages = append(messages, &sarama.ProducerMessage{
				Topic: topic, Partition: int32(partition), Value: sarama.StringEncoder(value)})
		}
		if err := send(producer, words[0], messages); err != nil {
			return err
		}
		fmt.Println("done")
	}
	return errors.Join(lines.Err(), producer.Close())
}

func send(producer sarama.SyncProducer, ending string, messages []*sarama.ProducerMessage) error {
	if ending == "flush" {
		return producer.SendMessages(messages)
	}
	if err := producer.BeginTxn(); err != nil {
		return err
	}
	if err := producer.SendMessages(messages); err != nil {
		return err
	}
	if ending == "commit" {
		return producer.CommitTxn()
	}
	return producer.AbortTxn()
}

func join(config *sarama.Config, brokers []string, topic, name string) error {
	config.Consumer.IsolationLevel = sarama.ReadCommitted
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = 200 * time.Millisecond
	config.Consumer.Group.Heartbeat.Interval = 300 * time.Millisecond
	group, err := sarama.NewConsumerGroup(brokers, name, config)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	// Consume returns at each rebalance.
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{topic}, printer{}); err != nil {
			return err
		}
	}
	return group.Close()
}

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println(message.Partition, message.Offset, string(message.Value))
		session.MarkMessage(message, "")
	}
	return nil
}
