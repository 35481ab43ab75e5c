// KafkaJS, behind the commands of test_groups.py.
const readline = require("node:readline");
const { Kafka, Partitioners, logLevel } = require("kafkajs");

const [command, address, topic, , name] = process.argv.slice(2);
const kafka = new Kafka({
  brokers: [address],
  logLevel: logLevel.WARN,
  logCreator: () => (entry) => console.error(JSON.stringify(entry)),
});

async function write(transactionalId) {
  const transactional = transactionalId && { transactionalId, idempotent: true, maxInFlightRequests: 1 };
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner, ...transactional });
  await producer.connect();
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [ending, ...words] = line.split(" ");
    const messages = words.map((word) => word.split(":")).map(([p, value]) => ({ partition: Number(p), value }));
    if (ending === "flush") {
      await producer.send({ topic, messages });
    } else {
      const transaction = await producer.transaction();
      await transaction.send({ topic, messages });
      await (ending === "commit" ? transaction.commit() : transaction.abort());
    }
    console.log("done");
  }
  await producer.disconnect();
}

async function join(groupId) {
  const consumer = kafka.consumer({ groupId, heartbeatInterval: 300, maxWaitTimeInMs: 300 });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) => console.log(`${partition} ${message.offset} ${message.value}`),
  });
  await new Promise((resolve) => process.stdin.on("end", resolve).resume());
  await consumer.disconnect();
}

({ write, join })[command](name);
