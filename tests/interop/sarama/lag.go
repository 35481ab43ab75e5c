package main

import (
	"errors"
	"fmt"

	"github.com/IBM/sarama"
)

// printLag polls as a lag exporter does. It prints `GROUP MEMBERS PARTITION OLDEST COMMITTED NEWEST` for each
// partition in which a group has committed.
func printLag(config *sarama.Config, brokers []string, topic string) error {
	client, err := sarama.NewClient(brokers, config)
	if err != nil {
		return err
	}
	admin, err := sarama.NewClusterAdminFromClient(client)
	if err != nil {
		return err
	}
	defer admin.Close()
	partitions, err := client.Partitions(topic)
	if err != nil {
		return err
	}
	groups, err := admin.ListConsumerGroups()
	if err != nil {
		return err
	}
	for group := range groups {
		described, err := admin.DescribeConsumerGroups([]string{group})
		if err != nil {
			return err
		}
		offsets, err := admin.ListConsumerGroupOffsets(group, map[string][]int32{topic: partitions})
		if err != nil {
			return err
		}
		for _, partition := range partitions {
			oldest, oldestErr := client.GetOffset(topic, partition, sarama.OffsetOldest)
			newest, newestErr := client.GetOffset(topic, partition, sarama.OffsetNewest)
			if err := errors.Join(oldestErr, newestErr); err != nil {
				return err
			}
			if committed := offsets.GetBlock(topic, partition).Offset; committed >= 0 {
				fmt.Println(group, len(described[0].Members), partition, oldest, committed, newest)
			}
		}
	}
	return nil
}
