use crate::testing::Rig;

#[tokio::test]
async fn records_replay_from_the_bucket_after_a_power_cut() {
    let mut rig = Rig::new(0);
    let records: Vec<_> = (0..100).flat_map(|_| rig.append_random()).collect();
    rig.flush().await.unwrap();
    rig.evict();
    rig.cut_power();
    rig.evict();
    assert_eq!(rig.log.status().local_bytes, 0);
    assert_eq!(rig.replay().await.unwrap(), records);
    rig.collect_all().await.unwrap();
    rig.assert_bucket_is_tidy().await;
}
