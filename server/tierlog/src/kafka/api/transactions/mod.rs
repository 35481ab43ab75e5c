//! The APIs of the transaction coordinator.

mod inspect;
mod producer;

use bytes::Bytes;
use tierlog_wire::Header;
use tierlog_wire::messages::ApiKey;

use super::{Context, Output};

/// Answers one of this module's APIs.
pub async fn answer(
    context: &Context,
    header: &Header,
    mut body: Bytes,
    _hung_up: impl Future<Output = ()>,
    output: &mut Output,
) -> anyhow::Result<()> {
    macro_rules! by {
        ($handler:path) => {
            reply!($handler, context, header, body, output)
        };
    }
    match header.api_key {
        ApiKey::InitProducerId => by!(producer::init_producer_id),
        ApiKey::AddPartitionsToTxn => by!(producer::add_partitions),
        ApiKey::AddOffsetsToTxn => by!(producer::add_offsets),
        ApiKey::EndTxn => by!(producer::end_transaction),
        ApiKey::WriteTxnMarkers => by!(inspect::write_markers),
        ApiKey::DescribeProducers => by!(inspect::describe_producers),
        ApiKey::DescribeTransactions => by!(inspect::describe_transactions),
        ApiKey::ListTransactions => by!(inspect::list_transactions),
        other => anyhow::bail!("{other:?} is not supported"),
    }
    Ok(())
}
