//! TensorBoard event files: checksummed records, each holding an `Event` protocol buffer.
//!
//! Only a handful of fields are needed, so they are encoded here by their numbers in `event.proto` and
//! `summary.proto`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sconce_runtime::{Error, Result};

use crate::Picture;

const FILE_PREFIX: &str = "events.out.tfevents.";

/// A new event file in a run's folder.
#[derive(Debug)]
pub(crate) struct TensorBoard {
    file: BufWriter<File>,
    path: PathBuf,
}

impl TensorBoard {
    /// Starts an event file in `dir`, after any that are there.
    ///
    /// With `purge_from_step`, TensorBoard discards what earlier files logged at that step and later ones.
    pub fn create(dir: impl AsRef<Path>, purge_from_step: Option<u64>) -> Result<Self> {
        let dir = dir.as_ref();
        let name = fs::create_dir_all(dir).and_then(|()| next_name(dir)).map_err(|cause| Error::writing(dir, cause))?;
        let path = dir.join(name);
        let file = File::create_new(&path).map_err(|cause| Error::writing(&path, cause))?;
        let mut board = Self { file: BufWriter::new(file), path };
        board.event(0, |event| event.bytes(field::FILE_VERSION, b"brain.Event:2"))?;
        if let Some(step) = purge_from_step {
            // TensorBoard takes the first start of a session that it sees as the beginning, and purges at later ones.
            let start = Message::default().integer(field::SESSION_STATUS, 1);
            for _ in 0..2 {
                board.event(step, |event| event.bytes(field::SESSION_LOG, &start.0))?;
            }
        }
        board.flush()?;
        Ok(board)
    }

    /// Logs a point of the curve `tag`. The format keeps it as an `f32`.
    pub fn scalar(&mut self, tag: &str, step: u64, value: f64) -> Result<()> {
        self.summary(tag, step, |entry| entry.float(field::SIMPLE_VALUE, value as f32))
    }

    /// Logs a picture.
    pub fn image(&mut self, tag: &str, step: u64, image: &Picture) -> Result<()> {
        let picture = Message::default()
            .integer(field::HEIGHT, image.height as u64)
            .integer(field::WIDTH, image.width as u64)
            .integer(field::CHANNELS, 3)
            .bytes(field::ENCODED_IMAGE, &image.png);
        self.summary(tag, step, |entry| entry.bytes(field::IMAGE, &picture.0))
    }

    /// Logs a config as the run's hyperparameters, under dotted keys.
    pub fn hyperparameters(&mut self, config: &toml::Table) -> Result<()> {
        let session = add_hyperparameters(Message::default(), "", config);
        let content = Message::default().bytes(field::SESSION_START_INFO, &session.0);
        let plugin = Message::default().bytes(field::PLUGIN_NAME, b"hparams").bytes(field::CONTENT, &content.0);
        let metadata = Message::default().bytes(field::PLUGIN_DATA, &plugin.0);
        self.summary("_hparams_/session_start_info", 0, |entry| entry.bytes(field::METADATA, &metadata.0))
    }

    /// Makes everything logged so far visible to TensorBoard.
    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().map_err(|cause| Error::writing(&self.path, cause))
    }

    fn summary(&mut self, tag: &str, step: u64, fill: impl FnOnce(Message) -> Message) -> Result<()> {
        let entry = fill(Message::default().bytes(field::TAG, tag.as_bytes()));
        let summary = Message::default().bytes(field::VALUE, &entry.0);
        self.event(step, |event| event.bytes(field::SUMMARY, &summary.0))
    }

    fn event(&mut self, step: u64, fill: impl FnOnce(Message) -> Message) -> Result<()> {
        let event = fill(Message::default().double(field::WALL_TIME, now().as_secs_f64()).integer(field::STEP, step));
        self.file.write_all(&record(&event.0)).map_err(|cause| Error::writing(&self.path, cause))
    }
}

fn add_hyperparameters(mut session: Message, path: &str, table: &toml::Table) -> Message {
    for (key, value) in table {
        let name = format!("{path}{key}");
        let value = match value {
            toml::Value::Table(inner) => {
                session = add_hyperparameters(session, &format!("{name}."), inner);
                continue;
            }
            toml::Value::Integer(number) => Message::default().double(field::NUMBER, *number as f64),
            toml::Value::Float(number) => Message::default().double(field::NUMBER, *number),
            toml::Value::Boolean(flag) => Message::default().integer(field::BOOLEAN, u64::from(*flag)),
            toml::Value::String(text) => Message::default().bytes(field::TEXT, text.as_bytes()),
            other => Message::default().bytes(field::TEXT, other.to_string().as_bytes()),
        };
        let entry = Message::default().bytes(field::ENTRY_KEY, name.as_bytes()).bytes(field::ENTRY_VALUE, &value.0);
        session = session.bytes(field::HPARAMS, &entry.0);
    }
    session
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// TensorBoard reads files in the order of their names, so the new one must sort last whatever the clock says.
fn next_name(dir: &Path) -> io::Result<String> {
    let mut seconds = now().as_secs();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        let stamp = name.to_str().and_then(|name| name.strip_prefix(FILE_PREFIX)?.split('.').next()?.parse().ok());
        seconds = seconds.max(stamp.map_or(0, |stamp: u64| stamp.saturating_add(1)));
    }
    Ok(format!("{FILE_PREFIX}{seconds:010}.sconce"))
}

fn record(payload: &[u8]) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (payload.len() as u64).to_le_bytes();
    [length.as_slice(), &checksum(&length), payload, &checksum(payload)].concat()
}

mod field {
    // Event
    pub const WALL_TIME: u8 = 1;
    pub const STEP: u8 = 2;
    pub const FILE_VERSION: u8 = 3;
    pub const SUMMARY: u8 = 5;
    pub const SESSION_LOG: u8 = 7;
    // SessionLog
    pub const SESSION_STATUS: u8 = 1;
    // Summary
    pub const VALUE: u8 = 1;
    // Summary.Value
    pub const TAG: u8 = 1;
    pub const SIMPLE_VALUE: u8 = 2;
    pub const IMAGE: u8 = 4;
    pub const METADATA: u8 = 9;
    // SummaryMetadata, and its PluginData
    pub const PLUGIN_DATA: u8 = 1;
    pub const PLUGIN_NAME: u8 = 1;
    pub const CONTENT: u8 = 2;
    // HParamsPluginData, its SessionStartInfo, and an entry of that map
    pub const SESSION_START_INFO: u8 = 3;
    pub const HPARAMS: u8 = 1;
    pub const ENTRY_KEY: u8 = 1;
    pub const ENTRY_VALUE: u8 = 2;
    // google.protobuf.Value
    pub const NUMBER: u8 = 2;
    pub const TEXT: u8 = 3;
    pub const BOOLEAN: u8 = 4;
    // Summary.Image
    pub const HEIGHT: u8 = 1;
    pub const WIDTH: u8 = 2;
    pub const CHANNELS: u8 = 3;
    pub const ENCODED_IMAGE: u8 = 4;
}

/// An encoded protocol buffer. A field starts with its number and, in the low three bits, its wire type.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u8, value: u64) -> Self {
        self.raw(&[field << 3]).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.raw(&[field << 3 | 1]).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, bytes: &[u8]) -> Self {
        self.raw(&[field << 3 | 2]).varint(bytes.len() as u64).raw(bytes)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.raw(&[field << 3 | 5]).raw(&value.to_le_bytes())
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By `tests/reference/images.py`.
    const REFERENCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/images/tensorboard.records");

    /// The events of a file without their times, having checked each record's framing.
    fn events(path: &Path) -> Vec<Vec<u8>> {
        let file = fs::read(path).unwrap();
        let (mut rest, mut events) = (file.as_slice(), Vec::new());
        while let Some(length) = rest.first_chunk() {
            let payload = &rest[12..][..u64::from_le_bytes(*length) as usize];
            rest = rest.strip_prefix(record(payload).as_slice()).unwrap();
            events.push(payload[9..].to_vec());
        }
        events
    }

    #[test]
    fn events_equal_those_that_tensorboard_encodes() {
        let folder = tempfile::tempdir().unwrap();
        let mut board = TensorBoard::create(&folder, Some(300)).unwrap();
        board.scalar("train/loss", 300, 0.1).unwrap();
        let image = Picture { tag: "sheet", width: 9, height: 6, png: (0..200).collect() };
        board.image("sheet", 70_000, &image).unwrap();
        board.flush().unwrap();

        let (ours, theirs) = (events(&board.path), events(Path::new(REFERENCE)));
        // Protobuf's own encoder leaves out the first event's step, which is zero.
        assert_eq!(ours[0][2..], theirs[0]);
        assert_eq!(ours[1..4], theirs[1..4]);
        // PNG encoders differ, so only the step and the picture's description can be compared with the reference.
        let description = &theirs[4][theirs[4].len() - 6..];
        assert_eq!(ours[4][..5], theirs[4][..5]);
        assert!(ours[4].windows(6).any(|bytes| bytes == description) && ours[4].ends_with(&image.png));
    }

    /// By `tests/reference/hyperparameters.py`.
    #[test]
    fn hyperparameters_equal_those_that_tensorboard_encodes() {
        let folder = tempfile::tempdir().unwrap();
        let mut board = TensorBoard::create(&folder, None).unwrap();
        let config = "a = { augment = true, betas = [0.9, 0.95] }\nb.c = { from = '花', lr = 0.25, steps = 3 }";
        board.hyperparameters(&config.parse().unwrap()).unwrap();
        board.flush().unwrap();
        let theirs = fs::read(Path::new(REFERENCE).with_file_name("hyperparameters.summary")).unwrap();
        assert!(events(&board.path)[1].ends_with(&theirs));
    }

    #[test]
    fn a_later_file_sorts_later_even_if_the_clock_went_back() {
        let folder = tempfile::tempdir().unwrap();
        let future = folder.path().join("events.out.tfevents.9000000000.zebra");
        fs::write(&future, "").unwrap();
        let [first, second] = [None, Some(1)].map(|step| TensorBoard::create(&folder, step).unwrap().path);
        assert!(future < first && first < second);
    }
}
