//! Local recovery and look-ups with `.index`, `.timeindex` and `.summary` files, and the bucket's index objects.

use super::bundle::{pack, unpack};
use super::partition::{block_on, exercise, files_of, rig_with};

pub fn run(input: &[u8]) {
    block_on(exercise(&unpack(input)));
}

pub fn seeds() -> Vec<Vec<u8>> {
    block_on(async {
        let mut rig = rig_with(2);
        let local = files_of(&rig);
        let mut bare = local.clone();
        bare.retain(|name, _| name.ends_with(".log"));
        rig.upload().await.expect("an upload");
        rig.evict();
        let cold = files_of(&rig);
        rig.append_random();
        rig.restart();
        [local, bare, cold, files_of(&rig)].iter().map(pack).collect()
    })
}
