use tierlog_wire::ResponseError;
use tierlog_wire::messages::{DescribeAclsRequest, DescribeAclsResponse};

use super::{Context, text};

/// Web consoles ask this to learn whether there is access control.
pub async fn describe_acls(_: &Context, _: DescribeAclsRequest, _: i16) -> DescribeAclsResponse {
    DescribeAclsResponse::default()
        .with_error_code(ResponseError::SecurityDisabled.code())
        .with_error_message(Some(text("this server has no access control")))
}
