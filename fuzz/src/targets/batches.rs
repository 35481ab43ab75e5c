//! Record batches in every codec, and transaction markers. The first byte picks the policy.

use bytes::Bytes;
use tierlog_hot::batch::{self, Batch, BatchBuilder, Codec, Marker, Policy, Record};

use super::bundle::repair_batches;

/// Far below the real limit, so that no run spends its time on a bomb.
const MAX_PLAIN_BYTES: usize = 1 << 16;

pub fn run(input: &[u8]) {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let mut bytes = bytes.to_vec();
    if choice & 0x80 == 0 {
        stretch_to_fit(&mut bytes);
    }
    if choice != 0xff {
        repair_batches(&mut bytes);
    }
    let policy = Policy {
        max_decompressed_bytes: MAX_PLAIN_BYTES,
        codec: Codec::ALL.get(usize::from(choice & 7)).copied(),
        require_keys: choice & 8 != 0,
        log_append_time: (choice & 16 != 0).then_some(5),
        timestamps: if choice & 32 == 0 { i64::MIN..=i64::MAX } else { 0..=2000 },
        ..Policy::default()
    };
    let bytes = Bytes::from(bytes);
    let outcome = batch::validate(&bytes, &policy);
    if matches!(outcome, Err(batch::Rejection::Unreadable(batch::BatchError::TooLarge(_)))) {
        return;
    }
    // Stored batches are read without being validated again.
    for batch in batch::batches(&bytes).flatten() {
        _ = (batch.verify(), batch.find_timestamp(1001, 1), Marker::read(&batch), batch.header.last_sequence());
        let is_readable = survives_a_rewrite(&batch);
        assert!(is_readable || outcome.is_err(), "a batch was accepted that cannot be read");
    }
}

/// Whether the records can be read. If so, writing them anew as compaction does must not change them.
fn survives_a_rewrite(batch: &Batch<'_>) -> bool {
    let (mut scratch, mut other_scratch) = (Vec::new(), Vec::new());
    let Ok(records) = batch.records(&mut scratch).and_then(Iterator::collect::<Result<Vec<_>, _>>) else {
        return false;
    };
    let mut builder = BatchBuilder::like(&batch.header, Codec::None);
    records.iter().for_each(|record| builder.keep(record));
    let rewritten = builder.finish();
    let rewritten = Batch::parse(&rewritten).expect("a whole batch");
    rewritten.verify().expect("a sound batch");
    let again: Result<Vec<_>, _> = rewritten.records(&mut other_scratch).expect("plain records").collect();
    let again = again.expect("sound records");
    assert!(again.iter().map(meaning).eq(records.iter().map(meaning)), "a rewrite changed the records");
    true
}

/// Headers compare by their encoding, which need not be the shortest.
fn meaning<'a>(record: &Record<'a>) -> impl PartialEq + use<'a> {
    (record.offset, record.timestamp, record.key, record.value, record.headers.collect::<Vec<_>>())
}

/// Makes the stated length true, so that mutations may add and remove bytes.
fn stretch_to_fit(bytes: &mut [u8]) {
    if let Some(stated) = bytes.len().checked_sub(12) {
        bytes[8..12].copy_from_slice(&(stated as u32).to_be_bytes());
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let batch = |codec| {
        let mut builder = BatchBuilder::new(codec);
        builder.set_producer(7, 1, 40);
        builder.push(1000, Some(b"key"), Some(&[b'v'; 70]), &[(b"name", Some(b"value")), (b"null", None)]);
        builder.push(1002, None, None, &[]);
        builder.finish()
    };
    let mut batches = Vec::from(Codec::ALL.map(batch));

    let snappy = batch(Codec::Snappy);
    let (header, block) = snappy.split_at(batch::HEADER_LEN);
    batches.push([header, b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01", &(block.len() as u32).to_be_bytes(), block].concat());

    for commit in [0, 1] {
        let mut builder = BatchBuilder::new(Codec::None);
        builder.set_producer(7, 1, -1);
        builder.push(1000, Some(&[0, 0, 0, commit]), Some(&[0, 0, 0, 0, 0, 3]), &[]);
        let mut marker = builder.finish();
        marker[22] |= 0x30;
        batches.push(marker);
    }
    batches.iter().flat_map(|batch| [7, 0, 20].map(|choice| [&[choice], &batch[..]].concat())).collect()
}
