package main

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"log"
	"net"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	responseTimeout  = 2 * time.Minute
	maxResponseBytes = 128 << 20

	// Positions in a record batch.
	batchLengthAt  = 8
	batchLengthEnd = 12
	batchCRCAt     = 17
	batchCRCEnd    = 21
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// connection carries requests of flexible versions. Responses arrive in the order of the requests.
type connection struct {
	socket            net.Conn
	formatter         *kmsg.RequestFormatter
	request, response []byte
	sent, received    int32
}

func dial(address string) *connection {
	socket, err := net.Dial("tcp", address)
	check(err)
	return &connection{socket: socket, formatter: kmsg.NewRequestFormatter(kmsg.FormatterClientID("load"))}
}

func (c *connection) send(request kmsg.Request) {
	c.request = c.formatter.AppendRequest(c.request[:0], request, c.sent)
	c.sent++
	check(c.socket.SetDeadline(time.Now().Add(responseTimeout)))
	_, err := c.socket.Write(c.request)
	check(err)
}

// receive decodes the next response, whose byte fields stay valid until the next call.
func (c *connection) receive(response kmsg.Response) {
	var head [9]byte // size, correlation id, count of tagged fields
	_, err := io.ReadFull(c.socket, head[:])
	check(err)
	size := int(binary.BigEndian.Uint32(head[:])) - 5
	if size < 0 || size > maxResponseBytes || int32(binary.BigEndian.Uint32(head[4:])) != c.received || head[8] != 0 {
		log.Fatalf("response %d has the unexpected header %x", c.received, head)
	}
	c.received++
	c.response = slices.Grow(c.response[:0], size)[:size]
	_, err = io.ReadFull(c.socket, c.response)
	check(err)
	check(response.ReadFrom(c.response))
}

func (c *connection) inFlight() int32 {
	return c.sent - c.received
}
