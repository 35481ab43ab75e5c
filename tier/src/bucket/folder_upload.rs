//! A large object on its way into a folder bucket.
//!
//! The store's own upload syncs once, at the end, with the writer waiting. Syncing each part keeps the disk busy while
//! the next one is being made.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use object_store::{MultipartUpload, PutPayload, PutResult, UploadPart};

use crate::blocking;

#[derive(Debug)]
pub(super) struct FolderUpload {
    path: PathBuf,
    file: Arc<File>,
    bytes: u64,
}

impl FolderUpload {
    pub async fn create(path: PathBuf) -> object_store::Result<Box<dyn MultipartUpload>> {
        let create = move || {
            // The store removes folders that have become empty, perhaps between these two calls.
            let attempt =
                || path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create_new(&path));
            let file = attempt().or_else(|_| attempt())?.into();
            Ok(Box::new(Self { path, file, bytes: 0 }) as Box<dyn MultipartUpload>)
        };
        blocking(create).await.map_err(store_error)
    }
}

#[async_trait::async_trait]
impl MultipartUpload for FolderUpload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let (file, mut position) = (self.file.clone(), self.bytes);
        self.bytes += part.content_length() as u64;
        Box::pin(blocking(move || {
            for piece in &part {
                file.write_all_at(piece, position).map_err(store_error)?;
                position += piece.len() as u64;
            }
            file.sync_data().map_err(store_error)
        }))
    }

    async fn complete(&mut self) -> object_store::Result<PutResult> {
        Ok(PutResult { e_tag: None, version: None, extensions: Default::default() })
    }

    async fn abort(&mut self) -> object_store::Result<()> {
        let path = self.path.clone();
        blocking(move || std::fs::remove_file(path)).await.map_err(store_error)
    }
}

fn store_error(error: io::Error) -> object_store::Error {
    object_store::Error::Generic { store: "LocalFileSystem", source: error.into() }
}
