import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Kafka's Java client with its default settings. Records come and go in the framing of records.py.
 *
 * <pre>
 * Client replay ADDRESS TOPIC [TIMESTAMP]
 * Client produce ADDRESS TOPIC CODEC
 * </pre>
 */
public final class Client {
    public static void main(String[] args) throws Exception {
        switch (args[0]) {
            case "replay" -> replay(args[1], args[2], args.length > 3 ? Long.valueOf(args[3]) : null);
            case "produce" -> produce(args[1], args[2], args[3]);
            default -> throw new IllegalArgumentException("unknown command " + args[0]);
        }
    }

    private static void replay(String address, String topic, Long since) throws IOException {
        Map<String, Object> settings = Map.of("bootstrap.servers", address);
        var bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaConsumer<>(settings, bytes, bytes);
                var out = new BufferedOutputStream(new FileOutputStream(FileDescriptor.out), 1 << 16)) {
            List<TopicPartition> partitions = consumer.partitionsFor(topic).stream()
                    .map(info -> new TopicPartition(topic, info.partition()))
                    .toList();
            consumer.assign(partitions);
            if (since == null) {
                partitions.forEach(partition -> consumer.seek(partition, 0));
            } else {
                var query = new HashMap<TopicPartition, Long>();
                partitions.forEach(partition -> query.put(partition, since));
                consumer.offsetsForTimes(query).forEach((partition, at) -> consumer.seek(partition, at.offset()));
            }
            var ends = consumer.endOffsets(partitions);
            while (partitions.stream().anyMatch(partition -> consumer.position(partition) < ends.get(partition))) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    write(out, record);
                }
            }
        }
    }

    private static void write(OutputStream out, ConsumerRecord<byte[], byte[]> record) throws IOException {
        var headers = new StringJoiner(",");
        record.headers().forEach(header -> headers.add(header.key() + "=" + new String(header.value(), UTF_8)));
        String line = record.partition() + " " + record.offset() + " " + record.timestamp() + " "
                + record.serializedKeySize() + " " + record.serializedValueSize() + " " + headers + "\n";
        out.write(line.getBytes(UTF_8));
        if (record.key() != null) {
            out.write(record.key());
        }
        if (record.value() != null) {
            out.write(record.value());
        }
    }

    private static void produce(String address, String topic, String codec) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", address, "compression.type", codec);
        var bytes = new ByteArraySerializer();
        var in = new BufferedInputStream(System.in);
        var expectedOffsets = new ArrayList<Long>();
        var acknowledgements = new ArrayList<Future<RecordMetadata>>();
        try (var producer = new KafkaProducer<>(settings, bytes, bytes)) {
            for (String line = readLine(in); !line.isEmpty(); line = readLine(in)) {
                String[] fields = line.split(" ", 6);
                byte[] key = readBytes(in, Integer.parseInt(fields[3]));
                byte[] value = readBytes(in, Integer.parseInt(fields[4]));
                var record = new ProducerRecord<>(
                        topic, Integer.valueOf(fields[0]), Long.valueOf(fields[2]), key, value);
                for (String header : fields[5].split(",")) {
                    if (!header.isEmpty()) {
                        String[] pair = header.split("=", 2);
                        record.headers().add(pair[0], pair[1].getBytes(UTF_8));
                    }
                }
                expectedOffsets.add(Long.valueOf(fields[1]));
                acknowledgements.add(producer.send(record));
            }
        }
        for (int i = 0; i < acknowledgements.size(); i++) {
            long offset = acknowledgements.get(i).get().offset();
            if (offset != expectedOffsets.get(i)) {
                throw new IllegalStateException("offset " + expectedOffsets.get(i) + " was acknowledged as " + offset);
            }
        }
    }

    private static String readLine(InputStream in) throws IOException {
        var line = new StringBuilder();
        for (int next = in.read(); next != -1 && next != '\n'; next = in.read()) {
            line.append((char) next);
        }
        return line.toString();
    }

    private static byte[] readBytes(InputStream in, int length) throws IOException {
        return length < 0 ? null : in.readNBytes(length);
    }
}
