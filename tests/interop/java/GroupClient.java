import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Kafka's Java client, behind the commands of test_groups.py. The variant is the group protocol. */
public final class GroupClient {
    public static void main(String[] args) throws Exception {
        switch (args[0]) {
            case "write" -> write(args[1], args[2], args.length > 4 ? args[4] : null);
            case "join" -> join(args[1], args[2], args[3], args[4]);
            default -> throw new IllegalArgumentException("unknown command " + args[0]);
        }
    }

    private static void write(String address, String topic, String transactionalId) throws Exception {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", address));
        if (transactionalId != null) {
            settings.put("transactional.id", transactionalId);
        }
        var in = new BufferedReader(new InputStreamReader(System.in));
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            if (transactionalId != null) {
                producer.initTransactions();
            }
            for (String line = in.readLine(); line != null; line = in.readLine()) {
                List<String> words = List.of(line.split(" "));
                if (transactionalId != null) {
                    producer.beginTransaction();
                }
                var acknowledgements = new ArrayList<Future<?>>();
                for (String word : words.subList(1, words.size())) {
                    String[] pair = word.split(":");
                    var record = new ProducerRecord<String, String>(topic, Integer.valueOf(pair[0]), null, pair[1]);
                    acknowledgements.add(producer.send(record));
                }
                for (var acknowledgement : acknowledgements) {
                    acknowledgement.get();
                }
                switch (words.get(0)) {
                    case "commit" -> producer.commitTransaction();
                    case "abort" -> producer.abortTransaction();
                    default -> producer.flush();
                }
                System.out.println("done");
            }
        }
    }

    private static void join(String address, String topic, String protocol, String group) {
        var settings = new HashMap<String, Object>(Map.of(
                "bootstrap.servers", address,
                "group.id", group,
                "group.protocol", protocol,
                "isolation.level", "read_committed",
                "auto.offset.reset", "earliest",
                "auto.commit.interval.ms", 200));
        if (protocol.equals("classic")) {
            settings.put("heartbeat.interval.ms", 300);
        }
        var endOfInput = new FutureTask<>(System.in::readAllBytes);
        var reader = new Thread(endOfInput);
        reader.setDaemon(true);
        reader.start();
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (!endOfInput.isDone()) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    System.out.println(record.partition() + " " + record.offset() + " " + record.value());
                }
            }
        }
    }
}
