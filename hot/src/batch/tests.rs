use bytes::Bytes;

use super::*;

fn sample(codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::new(codec);
    builder.push(500, Some(b"k"), Some(b"first"), &[(b"h", None), (b"h", Some(b"x"))]);
    builder.push(900, None, None, &[]);
    builder.push(100, Some(b""), Some(&[7; 300]), &[]);
    builder.finish()
}

fn assemble(mut header: Header, payload: &[u8]) -> Bytes {
    header.seal(payload);
    [&header.encode()[..], payload].concat().into()
}

fn edited(batch: &[u8], edit: impl FnOnce(&mut Header)) -> Bytes {
    let mut header = Header::parse(batch).unwrap();
    edit(&mut header);
    assemble(header, &batch[HEADER_LEN..])
}

fn stored(accepted: &Accepted) -> Vec<u8> {
    [&accepted.header.encode()[..], &accepted.payload].concat()
}

fn offsets_and_times(bytes: &[u8]) -> Vec<(i64, i64)> {
    let batch = Batch::parse(bytes).unwrap();
    batch.verify().unwrap();
    batch.records(&mut Vec::new()).unwrap().map(Result::unwrap).map(|r| (r.offset, r.timestamp)).collect()
}

#[test]
fn every_codec_round_trips_and_is_stored_as_sent() {
    for codec in Codec::ALL {
        let sent = sample(codec);
        assert_eq!(stored(&validate(&sent.clone().into(), &Policy::default()).unwrap()), sent);
        assert_eq!(offsets_and_times(&sent), [(0, 500), (1, 900), (2, 100)]);
        let mut scratch = Vec::new();
        let records: Vec<_> = Batch::parse(&sent).unwrap().records(&mut scratch).unwrap().flatten().collect();
        assert_eq!(records[0].headers.collect::<Vec<_>>(), [(&b"h"[..], None), (b"h", Some(&b"x"[..]))]);
        assert_eq!((records[1].key, records[1].value, records[2].key), (None, None, Some(&b""[..])));
    }
}

#[test]
fn snappy_in_java_framing_is_read() {
    let plain = sample(Codec::None);
    let mut payload = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in plain[HEADER_LEN..].chunks(100) {
        let block = snap::raw::Encoder::new().compress_vec(block).unwrap();
        payload.extend((block.len() as u32).to_be_bytes());
        payload.extend(block);
    }
    let framed = assemble(Header::parse(&sample(Codec::Snappy)).unwrap(), &payload);
    assert_eq!(offsets_and_times(&framed), offsets_and_times(&plain));
}

#[test]
fn compressed_payloads_must_be_whole_and_alone() {
    for codec in Codec::ALL {
        let sent = sample(codec);
        let (header, payload) = (Header::parse(&sent).unwrap(), &sent[HEADER_LEN..]);
        let cut = (1..=8).map(|missing| payload[..payload.len() - missing].to_vec());
        for payload in cut.chain([[payload, b"stray"].concat()]) {
            assert!(validate(&assemble(header, &payload), &Policy::default()).is_err(), "{codec:?}");
        }
    }
}

#[test]
fn a_bomb_stops_at_the_limit() {
    for codec in &Codec::ALL[1..] {
        let mut builder = BatchBuilder::new(*codec);
        builder.push(0, None, Some(&[0; 200_000]), &[]);
        let policy = Policy { max_decompressed_bytes: 100_000, ..Policy::default() };
        assert_eq!(validate(&builder.finish().into(), &policy).unwrap_err(), BatchError::TooLarge(100_000).into());
    }
}

#[test]
fn a_flood_of_headers_is_refused() {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.push(0, None, None, &vec![(&b""[..], None); 2_000_001]);
    assert_eq!(validate(&builder.finish().into(), &Policy::default()).unwrap_err(), Rejection::TooMany);
}

#[test]
fn a_wrong_maximum_timestamp_is_corrected() {
    let sent = edited(&sample(Codec::Lz4), |header| header.max_timestamp = 1);
    assert_eq!(stored(&validate(&sent, &Policy::default()).unwrap()), sample(Codec::Lz4));
}

#[test]
fn misnumbered_records_are_renumbered() {
    let mut builder = BatchBuilder::like(&Header::parse(&sample(Codec::Gzip)).unwrap(), Codec::Gzip);
    for timestamp in [1, 2, 3] {
        builder.keep(&Record { offset: 0, timestamp, key: None, value: None, headers: Headers::default() });
    }
    let accepted = validate(&builder.finish().into(), &Policy::default()).unwrap();
    assert_eq!(offsets_and_times(&stored(&accepted)), [(0, 1), (1, 2), (2, 3)]);
}

#[test]
fn the_policy_overrides_codec_and_time() {
    let policy = Policy { codec: Some(Codec::Zstd), log_append_time: Some(42), ..Policy::default() };
    let accepted = validate(&sample(Codec::None).into(), &policy).unwrap();
    assert_eq!(accepted.header.codec(), Ok(Codec::Zstd));
    assert_eq!(offsets_and_times(&stored(&accepted)), [(0, 42), (1, 42), (2, 42)]);
}

#[test]
fn offending_records_are_named() {
    let sent = sample(Codec::None).into();
    let keyed = Policy { require_keys: true, ..Policy::default() };
    assert_eq!(validate(&sent, &keyed).unwrap_err(), Rejection::MissingKeys(vec![1]));
    let timed = Policy { timestamps: 200..=600, ..keyed };
    assert_eq!(validate(&sent, &timed).unwrap_err(), Rejection::BadTimestamps(vec![1, 2]));
}

#[test]
fn lying_headers_are_refused() {
    let edits: [fn(&mut Header); 6] = [
        |header| header.base_offset = 1,
        |header| header.last_offset_delta = 7,
        |header| (header.record_count, header.last_offset_delta) = (i32::MAX, i32::MAX - 1),
        |header| (header.record_count, header.last_offset_delta) = (2, 1),
        |header| header.attributes |= 1 << 5,
        |header| header.producer_id = 3,
    ];
    for edit in edits {
        assert!(validate(&edited(&sample(Codec::None), edit), &Policy::default()).is_err());
    }
}

#[test]
fn mutated_batches_are_refused_or_readable() {
    let mut rng = fastrand::Rng::with_seed(1);
    let policy = Policy { max_decompressed_bytes: 1 << 20, ..Policy::default() };
    let samples = Codec::ALL.map(sample);
    for _ in 0..5000 {
        let mut bytes = rng.choice(&samples).unwrap().clone();
        let position = rng.usize(header::CRC_START..bytes.len());
        bytes[position] ^= rng.u8(1..);
        assert_eq!(validate(&bytes.clone().into(), &policy).unwrap_err(), BatchError::BadChecksum.into());
        if rng.bool() {
            bytes.truncate(rng.usize(HEADER_LEN..bytes.len()));
        }
        if let Ok(accepted) = validate(&edited(&bytes, |_| {}), &policy) {
            assert_eq!(offsets_and_times(&stored(&accepted)).len(), 3);
        }
    }
}
