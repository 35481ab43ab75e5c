import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.processor.StateRestoreListener;

/**
 * A Streams application that counts each value of APPLICATION-words, exactly once, and writes every new count to
 * APPLICATION-counts. It prints how much each store restores, and stops cleanly when standard input ends.
 *
 * <pre>
 * WordCount ADDRESS APPLICATION INSTANCE STATE_DIR
 * </pre>
 */
public final class WordCount implements StateRestoreListener {
    public static void main(String[] args) throws Exception {
        String application = args[1];
        var settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("application.id", application);
        settings.put("group.instance.id", args[2]);
        settings.put("state.dir", args[3]);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        // Without a cache no count is skipped, so the output shows any that is lost or repeated.
        settings.put("statestore.cache.max.bytes", 0);
        settings.put("commit.interval.ms", 500);
        // A batch must fit the small segments of the test.
        settings.put("producer.batch.size", 4096);
        settings.put("repartition.purge.interval.ms", 1000);
        settings.put("session.timeout.ms", 6000);
        settings.put("heartbeat.interval.ms", 300);

        var builder = new StreamsBuilder();
        builder.<String, String>stream(application + "-words")
                .groupBy((key, word) -> word, Grouped.as("by-word"))
                .count(Materialized.as("totals"))
                .toStream()
                .mapValues(count -> count.toString())
                .to(application + "-counts");

        try (var streams = new KafkaStreams(builder.build(), settings)) {
            streams.setGlobalStateRestoreListener(new WordCount());
            // No error is survived by replacing the thread: one that Streams calls fatal fails the test.
            streams.setStateListener((state, before) -> {
                if (state == KafkaStreams.State.ERROR) {
                    Runtime.getRuntime().halt(1);
                }
            });
            streams.start();
            System.in.readAllBytes();
        }
    }

    @Override
    public void onRestoreStart(TopicPartition changelog, String store, long start, long end) {}

    @Override
    public void onBatchRestored(TopicPartition changelog, String store, long end, long records) {}

    @Override
    public void onRestoreEnd(TopicPartition changelog, String store, long records) {
        System.out.println("restored " + records);
    }
}
