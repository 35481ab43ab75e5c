//! Cuts a stream of bytes into numbered lines, whatever the sizes of the pieces that it arrives in.
//!
//! Text may be UTF-8 or, with a byte order mark, UTF-16, which comes out as UTF-8; its lines end in LF, CRLF or CR.
//! Raw input is cut at LF and otherwise left alone.

use anyhow::{Result, bail, ensure};

/// No batch holds more once it is decompressed.
const MAX_LINE_BYTES: usize = tierlog_hot::batch::MAX_DECOMPRESSED_BYTES;

#[derive(Debug, Clone, Copy)]
enum Encoding {
    Undecided,
    AsIs,
    Utf16(fn([u8; 2]) -> u16),
    /// Nothing after a bad UTF-16 unit is decoded.
    Broken,
}

#[derive(Debug)]
pub struct Lines {
    is_text: bool,
    encoding: Encoding,
    undecoded: Vec<u8>,
    decoded: Vec<u8>,
    line_start: usize,
    /// There is no line end between `line_start` and here.
    searched_to: usize,
    after_carriage_return: bool,
    lines_returned: u64,
    has_ended: bool,
}

impl Lines {
    pub fn new(is_text: bool) -> Self {
        Self {
            is_text,
            encoding: if is_text { Encoding::Undecided } else { Encoding::AsIs },
            undecoded: Vec::new(),
            decoded: Vec::new(),
            line_start: 0,
            searched_to: 0,
            after_carriage_return: false,
            lines_returned: 0,
            has_ended: false,
        }
    }

    /// Adds the next piece of input. An empty piece is its end.
    pub fn push(&mut self, piece: &[u8]) {
        self.decoded.drain(..self.line_start);
        self.searched_to -= self.line_start;
        self.line_start = 0;
        self.has_ended = piece.is_empty();
        self.undecoded.extend_from_slice(piece);
        if let Encoding::Undecided = self.encoding {
            self.encoding = match self.undecoded[..] {
                [0xff, 0xfe, ..] => Encoding::Utf16(u16::from_le_bytes),
                [0xfe, 0xff, ..] => Encoding::Utf16(u16::from_be_bytes),
                [0xff | 0xfe] if !self.has_ended => return,
                _ => Encoding::AsIs,
            };
        }
        match self.encoding {
            Encoding::Utf16(unit) => self.decode_utf16(unit),
            Encoding::AsIs => self.decoded.append(&mut self.undecoded),
            Encoding::Undecided | Encoding::Broken => {}
        }
    }

    fn decode_utf16(&mut self, unit: fn([u8; 2]) -> u16) {
        let mut used = 0;
        for c in char::decode_utf16(self.undecoded.as_chunks().0.iter().copied().map(unit)).map_while(Result::ok) {
            self.decoded.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
            used += 2 * c.len_utf16();
        }
        self.undecoded.drain(..used);
        // Up to three bytes may be a character whose rest is yet to come.
        if self.undecoded.len() > 3 || (self.has_ended && !self.undecoded.is_empty()) {
            self.encoding = Encoding::Broken;
        }
    }

    /// The next whole line and its number, without its line end.
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>> {
        if self.after_carriage_return && self.line_start < self.decoded.len() {
            self.after_carriage_return = false;
            self.line_start += usize::from(self.decoded[self.line_start] == b'\n');
            self.searched_to = self.line_start;
        }
        let number = self.lines_returned + 1;
        let unsearched = &self.decoded[self.searched_to..];
        let found =
            if self.is_text { memchr::memchr2(b'\n', b'\r', unsearched) } else { memchr::memchr(b'\n', unsearched) };
        let line = self.line_start..found.map_or(self.decoded.len(), |index| self.searched_to + index);
        ensure!(line.len() <= MAX_LINE_BYTES, "line {number} is longer than {} MiB; split it up", MAX_LINE_BYTES >> 20);
        self.searched_to = line.end;
        if found.is_some() {
            self.after_carriage_return = self.decoded[line.end] == b'\r';
            self.searched_to += 1;
        } else if let Encoding::Broken = self.encoding {
            bail!("line {number} is not valid UTF-16, though the input begins as that; save it as UTF-8");
        } else if !self.has_ended || line.is_empty() {
            return Ok(None);
        }
        self.line_start = self.searched_to;
        self.lines_returned = number;
        Ok(Some((number, &self.decoded[line])))
    }
}

/// Removes spaces, tabs and byte order marks from both ends. Files that were joined have marks in the middle.
pub fn trim(line: &[u8]) -> &[u8] {
    let mut line = line.trim_ascii();
    while let Some(rest) = line.strip_prefix("\u{feff}".as_bytes()) {
        line = rest.trim_ascii_start();
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(input: &[u8], is_text: bool, piece_size: usize) -> (Vec<(u64, Vec<u8>)>, Option<String>) {
        let (mut lines, mut found) = (Lines::new(is_text), Vec::new());
        for piece in input.chunks(piece_size).chain([&[][..]]) {
            lines.push(piece);
            loop {
                match lines.next() {
                    Ok(Some((number, line))) => found.push((number, if is_text { trim(line) } else { line }.to_vec())),
                    Ok(None) => break,
                    Err(error) => return (found, Some(error.to_string())),
                }
            }
        }
        (found, None)
    }

    fn numbered(lines: &[&str]) -> Vec<(u64, Vec<u8>)> {
        (1..).zip(lines.iter().map(|line| line.as_bytes().to_vec())).collect()
    }

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn text_reads_the_same_however_it_was_saved_and_however_it_arrives() {
        let expected = ["a b", "", "é 🌋 \u{0a0d}", "z"];
        for line_end in ["\n", "\r\n", "\r", " \t\r\n "] {
            for ending in ["", line_end.trim_end_matches(' ')] {
                let text = expected.join(line_end) + ending;
                let marked = format!("\u{feff}{text}").into_bytes();
                for input in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), marked, text.into()] {
                    for piece_size in [1, 2, 3, 5, 100] {
                        assert_eq!(read(&input, true, piece_size), (numbered(&expected), None), "{input:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn raw_input_is_only_cut() {
        assert_eq!(read("\u{feff} a\r\n\nb\r".as_bytes(), false, 1).0, numbered(&["\u{feff} a\r", "", "b\r"]));
        assert_eq!(read(b"\xff\xfea", false, 1).0, [(1, b"\xff\xfea".to_vec())]);
    }

    #[test]
    fn broken_utf16_is_named_after_the_lines_before_it() {
        for tail in [&b"\x00"[..], b"\x00\xd8", b"\x00\xdcx\0\n\0"] {
            let (lines, error) = read(&[&utf16("a\nb", u16::to_le_bytes), tail].concat(), true, 100);
            assert_eq!(lines, numbered(&["a"]));
            assert!(error.unwrap().starts_with("line 2 is not valid UTF-16"));
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let (mut lines, piece) = (Lines::new(false), vec![0; MAX_LINE_BYTES]);
        lines.push(&piece);
        assert!(lines.next().unwrap().is_none());
        lines.push(b"x");
        assert!(lines.next().unwrap_err().to_string().starts_with("line 1 is longer than 64 MiB"));
    }
}
