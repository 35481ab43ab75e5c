//! From each key to its newest offset, in a fixed amount of memory.
//!
//! A key is known by 96 bits of a hash whose secret is drawn anew for every map, so nobody can craft a collision, and
//! the chance of one by accident is below 10⁻¹² for ten billion records against a full map of the default size.

use siphasher::sip128::SipHasher13;

const MAX_LOAD_PERCENT: usize = 85;
/// The table grows by this factor up to its final size, so a few keys cost little memory and stay in the CPU's cache.
const GROWTH: usize = 4;
const MIN_SLOTS: usize = 1024;
const MAX_DISTANCE: i64 = (u32::MAX >> 1) as i64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Fingerprint(u64, u32);

/// All zero when empty.
#[derive(Debug, Clone, Copy, Default)]
struct Slot {
    high: u64,
    low: u32,
    /// The newest offset's distance from the map's base, shifted left; the lowest bit is `was_deleted`.
    newest: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Newest {
    pub offset: i64,
    /// Some record of this key in the mapped range is a tombstone, though perhaps not the newest.
    pub was_deleted: bool,
}

#[derive(Debug)]
pub(super) struct KeyMap {
    hasher: SipHasher13,
    base_offset: i64,
    slots: Vec<Slot>,
    keys: usize,
    max_slots: usize,
}

/// One bit for each offset of a map's range: whether it is its key's newest.
#[derive(Debug)]
pub(super) struct Survivors {
    pub base_offset: i64,
    bits: Vec<u64>,
}

impl Survivors {
    pub fn contains(&self, offset: i64) -> bool {
        let distance = offset.wrapping_sub(self.base_offset) as usize;
        self.bits.get(distance / 64).is_some_and(|word| word >> (distance % 64) & 1 == 1)
    }
}

impl KeyMap {
    /// Never uses more than `budget_bytes`, even while it grows.
    pub fn new(base_offset: i64, budget_bytes: usize) -> Self {
        let max_slots = (budget_bytes / size_of::<Slot>() * GROWTH / (GROWTH + 1)).max(2);
        let mut slots = max_slots;
        while slots / GROWTH >= MIN_SLOTS {
            slots /= GROWTH;
        }
        let hasher = SipHasher13::new_with_keys(fastrand::u64(..), fastrand::u64(..));
        Self { hasher, base_offset, slots: vec![Slot::default(); slots], keys: 0, max_slots }
    }

    pub fn fingerprint(&self, key: &[u8]) -> Fingerprint {
        let hash = self.hasher.hash(key);
        Fingerprint(hash.h1.max(1), hash.h2 as u32)
    }

    /// Starts loading the keys' slots. A look-up is mostly a wait for memory, and these waits overlap.
    pub fn warm(&self, keys: impl Iterator<Item = Fingerprint>) {
        std::hint::black_box(keys.fold(0, |sum, key| sum ^ self.slots[self.home(key)].high));
    }

    /// Notes a record; offsets must ascend. Returns false, noting nothing, if the map can take no more.
    pub fn insert(&mut self, key: Fingerprint, offset: i64, is_tombstone: bool) -> bool {
        let distance = offset - self.base_offset;
        let mut index = self.find(key);
        let is_new = self.slots[index].high == 0;
        if distance > MAX_DISTANCE {
            return false;
        }
        if is_new && self.keys >= self.slots.len() * MAX_LOAD_PERCENT / 100 {
            if self.slots.len() * GROWTH > self.max_slots {
                return false;
            }
            self.grow();
            index = self.find(key);
        }
        let was_deleted = self.slots[index].newest & 1 | u32::from(is_tombstone);
        self.slots[index] = Slot { high: key.0, low: key.1, newest: (distance as u32) << 1 | was_deleted };
        self.keys += usize::from(is_new);
        true
    }

    pub fn get(&self, key: Fingerprint) -> Option<Newest> {
        let Slot { high, newest, .. } = self.slots[self.find(key)];
        (high != 0).then(|| Newest { offset: self.base_offset + i64::from(newest >> 1), was_deleted: newest & 1 == 1 })
    }

    /// `None` if they would not fit in the part of the budget that growing needed.
    pub fn survivors(&self, end_offset: i64) -> Option<Survivors> {
        let words = usize::try_from(end_offset - self.base_offset).ok()?.div_ceil(64);
        let fits = words * size_of::<u64>() <= self.max_slots / GROWTH * size_of::<Slot>();
        let mut bits = fits.then(|| vec![0; words])?;
        for slot in self.slots.iter().filter(|slot| slot.high != 0) {
            let distance = (slot.newest >> 1) as usize;
            *bits.get_mut(distance / 64)? |= 1 << (distance % 64);
        }
        Some(Survivors { base_offset: self.base_offset, bits })
    }

    fn home(&self, key: Fingerprint) -> usize {
        ((u128::from(key.0) * self.slots.len() as u128) >> 64) as usize
    }

    /// The key's slot, or the empty one where it belongs.
    fn find(&self, key: Fingerprint) -> usize {
        let mut index = self.home(key);
        while self.slots[index].high != 0 && Fingerprint(self.slots[index].high, self.slots[index].low) != key {
            index = if index + 1 == self.slots.len() { 0 } else { index + 1 };
        }
        index
    }

    fn grow(&mut self) {
        let larger = vec![Slot::default(); self.slots.len() * GROWTH];
        for slot in std::mem::replace(&mut self.slots, larger).into_iter().filter(|slot| slot.high != 0) {
            let index = self.find(Fingerprint(slot.high, slot.low));
            self.slots[index] = slot;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_fills_its_budget_and_forgets_nothing() {
        let (budget, base) = (1 << 20, 1 << 40);
        let mut map = KeyMap::new(base, budget);
        let key = |map: &KeyMap, number: i64| map.fingerprint(&number.to_be_bytes());
        let held = (0..).take_while(|&n| map.insert(key(&map, n), base + n, n == 7)).count() as i64;
        assert!(held > budget as i64 / 24 && map.slots.len() * size_of::<Slot>() * 5 / 4 <= budget);

        assert!(map.insert(key(&map, 7), base + held, false), "a full map still updates a known key");
        assert!(!map.insert(key(&map, 7), base + MAX_DISTANCE + 1, false));
        for number in 0..held {
            let offset = base + if number == 7 { held } else { number };
            assert_eq!(map.get(key(&map, number)), Some(Newest { offset, was_deleted: number == 7 }));
        }
        assert_eq!(map.get(key(&map, held)), None);
    }
}
