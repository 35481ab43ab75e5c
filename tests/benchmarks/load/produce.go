package main

import (
	"encoding/binary"
	"flag"
	"hash/crc32"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	produceVersion = 9
	maxInFlight    = 5 // the most that an idempotent producer may have
)

// produce writes as an idempotent producer with acks=all, uncompressed.
func produce(flags *flag.FlagSet, args []string) {
	t := targetFlags(flags)
	keys := flags.Int("keys", 1, "distinct keys")
	versions := flags.Int("versions", 1, "records for each key")
	valueBytes := flags.Int("value-bytes", 1024, "approximate size of a value")
	batchBytes := flags.Int("batch-bytes", 256<<10, "size at which a batch is sent")
	check(flags.Parse(args))

	values := payloads(*valueBytes)
	sources := make([]batchSource, t.partitions)
	for p := range sources {
		sources[p] = batchSource{
			keys:      shuffledKeys(*keys, *versions, p, t.partitions),
			values:    values,
			nextValue: p * len(values) / t.partitions,
		}
	}

	t.measure(func(c *connection, partitions []int32) (sent tally) {
		producer := initProducer(c)
		for {
			topic := kmsg.ProduceRequestTopic{Topic: t.topic}
			for _, p := range partitions {
				if batch, records := sources[p].next(producer, *batchBytes); records > 0 {
					topic.Partitions = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: p, Records: batch})
					sent.Bytes += int64(len(batch))
					sent.Records += int64(records)
				}
			}
			if len(topic.Partitions) == 0 {
				break
			}
			if c.inFlight() == maxInFlight {
				awaitAcknowledgement(c)
			}
			c.send(&kmsg.ProduceRequest{
				Version: produceVersion, Acks: -1, TimeoutMillis: 60_000, Topics: []kmsg.ProduceRequestTopic{topic},
			})
		}
		for c.inFlight() > 0 {
			awaitAcknowledgement(c)
		}
		return sent
	})
}

// initProducer retries, because a Kafka that has just started must first fetch a block of ids.
func initProducer(c *connection) *kmsg.InitProducerIDResponse {
	for attempt := 0; ; attempt++ {
		request := kmsg.NewPtrInitProducerIDRequest()
		request.Version = 4
		response := &kmsg.InitProducerIDResponse{Version: request.Version}
		c.send(request)
		c.receive(response)
		if err := kerr.ErrorForCode(response.ErrorCode); !kerr.IsRetriable(err) || attempt == 200 {
			check(err)
			return response
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func awaitAcknowledgement(c *connection) {
	response := kmsg.ProduceResponse{Version: produceVersion}
	c.receive(&response)
	for _, partition := range response.Topics[0].Partitions {
		check(kerr.ErrorForCode(partition.ErrorCode))
	}
}

// batchSource makes the batches of one partition.
type batchSource struct {
	keys       []uint32
	values     [][]byte
	nextValue  int
	sequence   int32
	batch, key []byte
}

// next returns a batch, valid until the next call, and its number of records: 0 at the end.
func (s *batchSource) next(producer *kmsg.InitProducerIDResponse, size int) ([]byte, int32) {
	now := time.Now().UnixMilli()
	header := kmsg.RecordBatch{
		PartitionLeaderEpoch: -1, Magic: 2, FirstTimestamp: now, MaxTimestamp: now,
		ProducerID: producer.ProducerID, ProducerEpoch: producer.ProducerEpoch, FirstSequence: s.sequence,
	}
	s.batch = header.AppendTo(s.batch[:0])
	for ; len(s.batch) < size && len(s.keys) > 0; s.keys = s.keys[1:] {
		s.key = strconv.AppendUint(append(s.key[:0], "order-"...), uint64(s.keys[0]), 10)
		record := kmsg.Record{OffsetDelta: header.NumRecords, Key: s.key, Value: s.values[s.nextValue]}
		// Attributes, timestamp delta and header count take one byte each.
		record.Length = int32(3 + varintBytes(int(record.OffsetDelta)) + fieldBytes(record.Key) + fieldBytes(record.Value))
		s.batch = record.AppendTo(s.batch)
		s.nextValue = (s.nextValue + 1) % len(s.values)
		header.NumRecords++
	}
	s.sequence += header.NumRecords

	header.LastOffsetDelta = header.NumRecords - 1
	header.Length = int32(len(s.batch) - batchLengthEnd)
	header.AppendTo(s.batch[:0]) // overwrites the provisional header in place
	binary.BigEndian.PutUint32(s.batch[batchCRCAt:], crc32.Checksum(s.batch[batchCRCEnd:], castagnoli))
	return s.batch, header.NumRecords
}

func fieldBytes(field []byte) int {
	return varintBytes(len(field)) + len(field)
}

func varintBytes(n int) int {
	var scratch [binary.MaxVarintLen64]byte
	return binary.PutVarint(scratch[:], int64(n))
}
