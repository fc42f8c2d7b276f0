//! Whose each page of the cache is, and which prefixes the pages hold.
//!
//! A full page is known by its tokens and by the page before it. So a sequence that begins as another did shares that
//! one's pages, for as long as nobody needs their room.

use std::collections::{BTreeMap, HashMap};

/// Names a whole prefix. A number is never used again, so nothing can follow a page that was evicted.
type Prefix = u64;
const EMPTY: Prefix = 0;

/// What a full page holds.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Contents {
    after: Prefix,
    tokens: Box<[u32]>,
}

/// The pages of one sequence, in order.
#[derive(Default)]
pub(super) struct PageTable {
    pub pages: Vec<u32>,
    /// How many of them are known by their contents, and the prefix that those make up.
    published: usize,
    prefix: Prefix,
}

#[derive(Default)]
struct Page {
    users: usize,
    contents: Option<Contents>,
    /// Its place among the idle pages.
    released_at: u64,
}

pub(super) struct Pages {
    page_tokens: usize,
    limit: usize,
    /// Whether an idle page is evicted before a new one is taken, so that memory grows only with the work in progress.
    is_frugal: bool,
    /// Those that have ever been used.
    pages: Vec<Page>,
    blank: Vec<u32>,
    /// Pages with contents and no user, the next to be evicted first.
    idle: BTreeMap<u64, u32>,
    by_contents: HashMap<Contents, (u32, Prefix)>,
    /// Counts prefixes and releases.
    clock: u64,
}

impl Pages {
    pub fn new(page_tokens: usize, limit: usize, is_frugal: bool) -> Self {
        Self {
            page_tokens,
            limit,
            is_frugal,
            pages: Vec::new(),
            blank: Vec::new(),
            idle: BTreeMap::new(),
            by_contents: HashMap::new(),
            clock: EMPTY,
        }
    }

    /// An empty one like it, with another limit.
    pub fn resized(&self, limit: usize) -> Self {
        Self::new(self.page_tokens, limit, self.is_frugal)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn page_tokens(&self) -> usize {
        self.page_tokens
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.blank.len() - self.idle.len()
    }

    /// Starts a table with the cached pages that `tokens` begin with.
    pub fn share_prefix(&mut self, tokens: &[u32]) -> PageTable {
        let mut table = PageTable::default();
        while let Some(&(number, prefix)) =
            self.next_contents(&table, tokens).and_then(|next| self.by_contents.get(&next))
        {
            let page = &mut self.pages[number as usize];
            if page.users == 0 {
                self.idle.remove(&page.released_at);
            }
            page.users += 1;
            table.pages.push(number);
            table.published += 1;
            table.prefix = prefix;
        }
        table
    }

    /// What the first unpublished page of `table` will hold, if `tokens` fill it.
    pub fn next_contents(&self, table: &PageTable, tokens: &[u32]) -> Option<Contents> {
        let tokens = tokens.chunks_exact(self.page_tokens).nth(table.published)?;
        Some(Contents { after: table.prefix, tokens: tokens.into() })
    }

    /// Gives `table` room for `len` tokens, if that leaves `spare` pages. Otherwise it changes nothing.
    pub fn grow(&mut self, table: &mut PageTable, len: usize, spare: usize) -> bool {
        let missing = len.div_ceil(self.page_tokens).saturating_sub(table.pages.len());
        if missing + spare > self.limit - self.in_use() {
            return false;
        }
        for _ in 0..missing {
            let number = self.blank.pop().or_else(|| self.evict()).unwrap_or_else(|| {
                self.pages.push(Page::default());
                self.pages.len() as u32 - 1
            });
            self.pages[number as usize].users = 1;
            table.pages.push(number);
        }
        true
    }

    fn evict(&mut self) -> Option<u32> {
        if !self.is_frugal && self.pages.len() < self.limit {
            return None;
        }
        let (_, number) = self.idle.pop_first()?;
        if let Some(contents) = self.pages[number as usize].contents.take() {
            self.by_contents.remove(&contents);
        }
        Some(number)
    }

    /// Lets others share the pages that the `computed` tokens fill.
    pub fn publish(&mut self, table: &mut PageTable, computed: &[u32]) {
        while let Some(contents) = self.next_contents(table, computed) {
            let number = table.pages[table.published];
            // If another sequence got there first, this page stays its owner's alone.
            let (_, prefix) = self.by_contents.entry(contents.clone()).or_insert_with(|| {
                self.pages[number as usize].contents = Some(contents);
                self.clock += 1;
                (number, self.clock)
            });
            table.prefix = *prefix;
            table.published += 1;
        }
    }

    pub fn release(&mut self, table: PageTable) {
        // From the end, which is then evicted first: a page is of no use without those before it.
        for number in table.pages.into_iter().rev() {
            let page = &mut self.pages[number as usize];
            page.users -= 1;
            if page.users == 0 && page.contents.is_none() {
                self.blank.push(number);
            } else if page.users == 0 {
                self.clock += 1;
                page.released_at = self.clock;
                self.idle.insert(self.clock, number);
            }
        }
    }

    /// Shares nothing that has been computed so far.
    pub fn forget_contents(&mut self) {
        self.by_contents.clear();
        self.pages.iter_mut().for_each(|page| page.contents = None);
        self.blank.extend(std::mem::take(&mut self.idle).into_values());
    }
}

#[cfg(test)]
mod tests {
    use sconce_runtime::Rng;

    use super::*;

    /// Each page stands in for its keys and values with the whole prefix that it was computed from.
    #[test]
    fn a_shared_page_always_holds_its_users_prefix_and_none_is_lost() {
        for (seed, is_frugal) in [(0, false), (1, true)] {
            let mut rng = Rng::new(seed);
            let mut pages = Pages::new(2, 12, is_frugal);
            let mut stored: HashMap<u32, Vec<u32>> = HashMap::new();
            let mut live: Vec<(PageTable, Vec<u32>)> = Vec::new();
            let mut shared = 0;
            for _ in 0..3000 {
                let tokens: Vec<u32> = (0..1 + rng.below(9)).map(|_| rng.below(2) as u32).collect();
                let mut table = pages.share_prefix(&tokens[..tokens.len() - 1]);
                let cached = table.pages.len();
                shared += cached;
                if pages.grow(&mut table, tokens.len(), 0) {
                    for (index, page) in table.pages.iter().enumerate().skip(cached) {
                        stored.insert(*page, tokens[..tokens.len().min(2 * index + 2)].to_vec());
                    }
                    pages.publish(&mut table, &tokens);
                    live.push((table, tokens));
                } else {
                    pages.release(table);
                }
                for (table, tokens) in &live {
                    for (index, page) in table.pages.iter().enumerate() {
                        assert_eq!(stored[page], tokens[..tokens.len().min(2 * index + 2)]);
                    }
                }
                if rng.below(2) == 0 && !live.is_empty() {
                    pages.release(live.swap_remove(rng.below(live.len())).0);
                }
                if rng.below(200) == 0 {
                    pages.forget_contents();
                }
            }
            live.into_iter().for_each(|(table, _)| pages.release(table));
            assert!(shared > 1000 && pages.in_use() == 0 && pages.pages.len() <= 12 && pages.by_contents.len() <= 12);
        }
    }
}
