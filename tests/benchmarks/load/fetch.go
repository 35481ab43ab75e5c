package main

import (
	"encoding/binary"
	"flag"
	"hash/crc32"
	"log"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The limits are the defaults of the Java client and of franz-go.
const (
	fetchVersion      = 12
	fetchMaxBytes     = 50 << 20
	partitionMaxBytes = 1 << 20
	fetchMaxWait      = 500
)

// fetch reads from offset 0 to the end with one request in flight for each connection, as
// consumers do, and checks every batch's CRC.
func fetch(flags *flag.FlagSet, args []string) {
	t := targetFlags(flags)
	check(flags.Parse(args))

	t.measure(func(c *connection, partitions []int32) (read tally) {
		positions := map[int32]int64{}
		for _, partition := range partitions {
			positions[partition] = 0
		}
		for lastProgress := time.Now(); len(positions) > 0; {
			c.send(fetchRequest(t.topic, positions))
			response := kmsg.FetchResponse{Version: fetchVersion}
			c.receive(&response)
			check(kerr.ErrorForCode(response.ErrorCode))
			for _, p := range response.Topics[0].Partitions {
				check(kerr.ErrorForCode(p.ErrorCode))
				position := readBatches(p.RecordBatches, positions[p.Partition], &read)
				if position > positions[p.Partition] {
					lastProgress = time.Now()
				}
				positions[p.Partition] = position
				if position >= p.HighWatermark {
					delete(positions, p.Partition)
				}
			}
			if time.Since(lastProgress) > responseTimeout {
				log.Fatalf("the replay is stuck at %v", positions)
			}
		}
		return read
	})
}

func fetchRequest(name string, positions map[int32]int64) *kmsg.FetchRequest {
	topic := kmsg.FetchRequestTopic{Topic: name}
	for index, position := range positions {
		partition := kmsg.NewFetchRequestTopicPartition()
		partition.Partition, partition.FetchOffset, partition.PartitionMaxBytes = index, position, partitionMaxBytes
		topic.Partitions = append(topic.Partitions, partition)
	}
	request := kmsg.NewPtrFetchRequest()
	request.Version, request.ReplicaID, request.SessionEpoch = fetchVersion, -1, -1
	request.MinBytes, request.MaxBytes, request.MaxWaitMillis = 1, fetchMaxBytes, fetchMaxWait
	request.Topics = []kmsg.FetchRequestTopic{topic}
	return request
}

// readBatches counts the whole batches in data and returns the offset after the last.
func readBatches(data []byte, position int64, read *tally) int64 {
	for len(data) >= batchLengthEnd {
		size := batchLengthEnd + int(binary.BigEndian.Uint32(data[batchLengthAt:]))
		if size > len(data) {
			break
		}
		var batch kmsg.RecordBatch
		check(batch.ReadFrom(data[:size]))
		if batch.FirstOffset < position || crc32.Checksum(data[batchCRCEnd:size], castagnoli) != uint32(batch.CRC) {
			log.Fatalf("the batch at offset %d is repeated or damaged", batch.FirstOffset)
		}
		position = batch.FirstOffset + int64(batch.LastOffsetDelta) + 1
		read.Bytes += int64(size)
		read.Records += int64(batch.NumRecords)
		data = data[size:]
	}
	return position
}
