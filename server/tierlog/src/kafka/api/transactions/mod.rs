use tierlog_broker::Refusal;
use tierlog_wire::ResponseError;
use tierlog_wire::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Context, error_code};

pub async fn init_producer_id(context: &Context, request: InitProducerIdRequest, _: i16) -> InitProducerIdResponse {
    let id = if request.transactional_id.is_some() {
        Err(Refusal::invalid_request("this server does not support transactions"))
    } else if (request.producer_id.0 == -1) != (request.producer_epoch == -1) {
        Err(Refusal::invalid_request("a producer id and its epoch go together"))
    } else {
        // Clients retry on this code, and give up on a storage error.
        let retriable = |refusal| Refusal { code: ResponseError::CoordinatorLoadInProgress, ..refusal };
        context.broker.new_producer_id().await.map_err(retriable)
    };
    InitProducerIdResponse::default()
        .with_error_code(error_code(&id))
        .with_producer_epoch(if id.is_ok() { 0 } else { -1 })
        .with_producer_id(id.unwrap_or(-1).into())
}

/// Answers one of this module's APIs. `_hung_up` completes when the client has left.
pub async fn answer(
    context: &Context,
    header: &tierlog_wire::Header,
    mut body: bytes::Bytes,
    _hung_up: impl Future<Output = ()>,
    output: &mut super::Output,
) -> anyhow::Result<()> {
    use tierlog_wire::messages::ApiKey;
    match header.api_key {
        ApiKey::InitProducerId => reply!(init_producer_id, context, header, body, output),
        other => anyhow::bail!("{other:?} is not supported"),
    }
    Ok(())
}
