package main

import (
	"fmt"
	"math/rand/v2"
)

const payloadPoolBytes = 8 << 20

var (
	statuses  = []string{"placed", "paid", "packed", "shipped", "delivered", "returned"}
	countries = []string{"DE", "US", "JP", "BR", "IN", "FR", "NG", "AU"}
	products  = []string{"kettle", "desk lamp", "rain jacket", "notebook", "headphones", "olive oil", "tent"}
)

// payloads returns distinct JSON orders, each grown by line items to about size bytes.
// The smallest order takes about 110 bytes.
func payloads(size int) [][]byte {
	const itemBytes = 70
	random := rand.New(rand.NewPCG(1, 1))
	pick := func(words []string) string { return words[random.IntN(len(words))] }
	pool := make([][]byte, max(1, payloadPoolBytes/size))
	for i := range pool {
		order := fmt.Appendf(nil, `{"order":"%016x","customer":%d,"status":%q,"country":%q,"total":%.2f,"items":[`,
			random.Uint64(), random.IntN(5_000_000), pick(statuses), pick(countries), random.Float64()*900)
		for separator := ""; len(order)+itemBytes/2 < size; separator = "," {
			order = fmt.Appendf(order, `%s{"sku":"SKU-%06d","name":%q,"quantity":%d,"price":%.2f}`,
				separator, random.IntN(200_000), pick(products), 1+random.IntN(5), random.Float64()*200)
		}
		pool[i] = append(order, "]}"...)
	}
	return pool
}

// shuffledKeys returns each key of one partition `versions` times, in random order, so that
// superseded records are spread over the whole log.
func shuffledKeys(keys, versions, partition, partitions int) []uint32 {
	var order []uint32
	for key := partition; key < keys; key += partitions {
		for range versions {
			order = append(order, uint32(key))
		}
	}
	random := rand.New(rand.NewPCG(2, uint64(partition)))
	random.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
	return order
}
