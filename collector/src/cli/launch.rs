//! Starts the user's command as a target, and sees it to its end.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, Signal};
use tokio::process::{Child, Command};

use crate::cure::NotLaunched;
use crate::event::Pid;
use crate::invoker::Invoker;
use crate::source::live::TargetSet;

/// Where the command reads and writes.
#[derive(Clone, Copy)]
pub enum Streams {
    Ours,
    /// Its output joins standard error.
    OffStdout,
    /// It has no input, and its output is kept only if standard error is redirected.
    OffTerminal,
}

pub struct Launched(Child);

impl Launched {
    /// `open_files` is the limit that we ourselves were started with.
    pub fn start(
        (program, arguments): (&OsString, &[OsString]),
        targets: Arc<TargetSet>,
        streams: Streams,
        open_files: Rlimit,
    ) -> Result<Self, NotLaunched> {
        let mut command = Command::new(program);
        command.args(arguments);
        match streams {
            Streams::Ours => &mut command,
            Streams::OffStdout => command.stdout(io::stderr()),
            Streams::OffTerminal if io::stderr().is_terminal() => {
                command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null())
            }
            Streams::OffTerminal => command.stdin(Stdio::null()).stdout(io::stderr()),
        };
        let invoker = Invoker::through_sudo();
        if let Some(user) = invoker.as_ref().and_then(Invoker::account) {
            command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        let identity = invoker.map(|invoker| (invoker.groups(), invoker));
        let prepare = move || {
            rustix::process::setrlimit(Resource::Nofile, open_files)?;
            if let Some((groups, invoker)) = &identity {
                nix::unistd::setgroups(groups)?;
                nix::unistd::setgid(invoker.gid)?;
                nix::unistd::setuid(invoker.uid)?;
            }
            targets.admit_launched();
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls and atomic stores, which are safe after `fork`.
        unsafe { command.pre_exec(prepare) };
        command.spawn().map(Self).map_err(|error| NotLaunched { program: program.clone(), error })
    }

    /// `None` once it has ended.
    pub fn pid(&self) -> Option<Pid> {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid().and_then(|pid| rustix::process::Pid::from_raw(pid as i32)) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Option<std::process::ExitStatus> {
        self.0.try_wait().ok()?
    }

    /// Its exit status, as a shell gives it.
    pub async fn wait(&mut self) -> io::Result<u8> {
        let status = self.0.wait().await?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }
}
