//! Rows on their way to a row group, laid out as Arrow wants them.
//!
//! Arrow's own builders reserve kilobytes for each column, too much to keep a set for each of thousands of days.

use std::sync::Arc;

use arrow_array::types::{BinaryType, ByteArrayType, Utf8Type};
use arrow_array::{
    ArrayRef, GenericByteArray, Int32Array, Int64Array, ListArray, StructArray, TimestampMicrosecondArray,
};
use arrow_buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow_schema::ArrowError;
use tierlog_hot::batch::Record;

use super::schema::{HEADER, HEADER_FIELDS, TIME_ZONE};

/// What a row and a header take besides their contents.
const ROW_BYTES: usize = 44;
const HEADER_BYTES: usize = 10;

/// The owner ends a row group long before its 32-bit positions could overflow.
#[derive(Debug, Default)]
pub(crate) struct Rows {
    partitions: Vec<i32>,
    offsets: Vec<i64>,
    times_us: Vec<i64>,
    keys: TextOrBytes,
    values: TextOrBytes,
    header_ends: Vec<i32>,
    header_keys: Column,
    header_values: Column,
    bytes: usize,
}

impl Rows {
    /// `time_ms` comes from [`row_time_ms`](super::row_time_ms).
    pub fn push(&mut self, partition: i32, record: &Record<'_>, time_ms: i64) {
        self.partitions.push(partition);
        self.offsets.push(record.offset);
        self.times_us.push(time_ms * 1000);
        self.bytes += ROW_BYTES + self.keys.push(record.key) + self.values.push(record.value);
        for (key, value) in record.headers {
            let key = String::from_utf8_lossy(key);
            self.bytes += HEADER_BYTES + self.header_keys.push(Some(key.as_bytes())) + self.header_values.push(value);
        }
        self.header_ends.push(self.header_keys.ends.len() as i32);
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    /// The memory in use, spare capacity aside.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// In the order of the schema.
    pub(super) fn into_columns(self) -> Result<[ArrayRef; 8], ArrowError> {
        let header_columns =
            vec![self.header_keys.into_array::<Utf8Type>()?, self.header_values.into_array::<BinaryType>()?];
        let headers = Arc::new(StructArray::try_new(HEADER_FIELDS.clone(), header_columns, None)?);
        Ok([
            Arc::new(Int32Array::from(self.partitions)),
            Arc::new(Int64Array::from(self.offsets)),
            Arc::new(TimestampMicrosecondArray::from(self.times_us).with_timezone(TIME_ZONE)),
            self.keys.text.into_array::<Utf8Type>()?,
            self.values.text.into_array::<Utf8Type>()?,
            self.keys.binary.into_array::<BinaryType>()?,
            self.values.binary.into_array::<BinaryType>()?,
            Arc::new(ListArray::try_new(HEADER.clone(), positions(self.header_ends), headers, None)?),
        ])
    }
}

/// A pair of columns, since one string that is not UTF-8 makes most readers refuse a whole file.
#[derive(Debug, Default)]
struct TextOrBytes {
    text: Column,
    binary: Column,
}

impl TextOrBytes {
    fn push(&mut self, item: Option<&[u8]>) -> usize {
        let is_text = item.is_some_and(|bytes| simdutf8::basic::from_utf8(bytes).is_ok());
        self.text.push(item.filter(|_| is_text)) + self.binary.push(item.filter(|_| !is_text))
    }
}

#[derive(Debug, Default)]
struct Column {
    contents: Vec<u8>,
    ends: Vec<i32>,
    is_present: Vec<bool>,
}

impl Column {
    /// Returns the item's length.
    fn push(&mut self, item: Option<&[u8]>) -> usize {
        let bytes = item.unwrap_or_default();
        self.contents.extend_from_slice(bytes);
        self.ends.push(self.contents.len() as i32);
        self.is_present.push(item.is_some());
        bytes.len()
    }

    fn into_array<T: ByteArrayType<Offset = i32>>(self) -> Result<ArrayRef, ArrowError> {
        let nulls = self.is_present.contains(&false).then(|| NullBuffer::from(self.is_present));
        Ok(Arc::new(GenericByteArray::<T>::try_new(positions(self.ends), Buffer::from_vec(self.contents), nulls)?))
    }
}

fn positions(mut ends: Vec<i32>) -> OffsetBuffer<i32> {
    ends.insert(0, 0);
    OffsetBuffer::new(ends.into())
}
