//! What monitoring tools ask about features that one node without access control does not have.

use tierlog_wire::ResponseError;
use tierlog_wire::messages::{
    DescribeAclsRequest, DescribeAclsResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use super::{Context, text};

pub async fn describe_acls(_: &Context, _: DescribeAclsRequest, _: i16) -> DescribeAclsResponse {
    DescribeAclsResponse::default()
        .with_error_code(ResponseError::SecurityDisabled.code())
        .with_error_message(Some(text("this server has no access control")))
}

/// A reassignment moves replicas between nodes. Moves between data directories show in DescribeLogDirs.
pub async fn list_partition_reassignments(
    _: &Context,
    _: ListPartitionReassignmentsRequest,
    _: i16,
) -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}
