//! The built command.

mod check;
mod convert;
mod declared_base;
mod distributed;
mod extract;
#[cfg(target_os = "linux")]
mod faults;
mod fuse;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod inspect;
#[cfg(target_os = "linux")]
mod limits;
mod manners;
#[cfg(target_os = "linux")]
mod mounts;
mod paths;
mod quantize;
mod record;
#[cfg(target_os = "linux")]
mod reflinks;
mod signals;
#[cfg(target_os = "linux")]
mod threads;
mod verify;

use std::fs;
use std::process::{Command, Output, Stdio};

use lorafuse::DType;
use serde_json::Value;

use crate::support::{Folder, Lora, Model, read_json, snapshot};

/// A working directory with a model in `base` and its adapter in `adapter`.
pub struct Desk {
    pub folder: Folder,
    pub model: Model,
    pub lora: Lora,
    hub_home: Folder,
}

pub const FUSE: &str = "fuse --model base --adapter adapter --output out";

impl Desk {
    pub fn new() -> Self {
        Self::of(Model::llama(4, DType::F32))
    }

    pub fn of(model: Model) -> Self {
        let lora = Lora::on(&model, &["q_proj", "v_proj"], 3, 7);
        let desk = Self { folder: Folder::new(), model, lora, hub_home: Folder::new() };
        desk.put("base", &desk.model.save());
        desk.put("adapter", &desk.lora.peft());
        desk
    }

    /// Copies a folder in, over any of that name.
    pub fn put(&self, name: &str, content: &Folder) {
        fs::remove_dir_all(self.folder.join(name)).ok();
        for (file, bytes) in snapshot(content) {
            self.folder.write(&format!("{name}/{file}"), bytes);
        }
    }

    /// Sets a field of a JSON file.
    pub fn edit(&self, file: &str, field: &str, value: impl Into<Value>) {
        let mut fields = read_json(self.folder.join(file));
        fields[field] = value.into();
        self.folder.write(file, fields.to_string());
    }

    /// A program that runs here, with none of the user's settings, and offline.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            let prefixes = ["HF_", "HUGGINGFACE_", "MLX_", "RUST_LOG", "TRANSFORMERS_", "CLICOLOR"];
            if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.hub_home.path());
        command.current_dir(&self.folder).stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The command, with the words of `line` as its arguments.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_lorafuse"));
        command.args(line.split_whitespace());
        command
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(&mut self.command(line))
    }

    /// The same under a limit of the shell's, such as `-v 2000000`.
    #[cfg(target_os = "linux")]
    pub fn run_under(&self, limit: &str, line: &str) -> Run {
        let script = format!("ulimit {limit} && exec \"$0\" {line}");
        Run::of(self.program("sh").args(["-c", &script, env!("CARGO_BIN_EXE_lorafuse")]))
    }

    /// The names in the working directory, hidden ones too.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Asserts that a folder is the model with the adapter fused in at this strength.
    #[track_caller]
    pub fn assert_fused(&self, name: &str, strength: f64) {
        let got = crate::support::read_model(self.folder.join(name));
        self.model.assert_fused(&got, &self.lora.expected(&self.model, strength));
    }
}

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, mentions: &[&str]) {
    for mention in mentions {
        assert!(text.contains(mention), "no {mention:?} in:\n{text}");
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Asserts success, and these mentions on stdout.
    #[track_caller]
    pub fn says(self, mentions: &[&str]) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        assert_mentions(&self.stdout, mentions);
        self
    }

    /// Asserts this exit code, and these mentions on stderr.
    #[track_caller]
    pub fn ends(self, code: i32, mentions: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        assert_mentions(&self.stderr, mentions);
        self
    }

    /// All of stdout as one object, whose `ok` must agree with the exit code.
    #[track_caller]
    pub fn json(&self) -> Value {
        let object: Value = serde_json::from_str(&self.stdout).expect(&self.stdout);
        assert_eq!(object["ok"], self.code == Some(0), "{self:#?}");
        assert_eq!(object["problems"].as_array().unwrap().is_empty(), self.code == Some(0));
        object
    }

    #[track_caller]
    pub fn kinds(&self) -> Vec<String> {
        let object = self.json();
        let problems = object["problems"].as_array().unwrap().iter();
        problems.map(|problem| problem["kind"].as_str().unwrap().into()).collect()
    }
}
