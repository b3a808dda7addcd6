//! Takes over the terminal, and gives it back on every way out: a return, an error, a panic or Ctrl-Z.

use std::io::{self, BufWriter, IsTerminal, Stdout};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};

use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::{Frame, Terminal};
use tokio::sync::mpsc::{Receiver, channel};

static IS_TAKEN: AtomicBool = AtomicBool::new(false);

pub struct Screen {
    /// Its own `drop` panics if the terminal has gone.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    log_level: log::LevelFilter,
}

fn take() -> io::Result<()> {
    IS_TAKEN.store(true, Ordering::SeqCst);
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen, terminal::Clear(terminal::ClearType::All))
}

fn give_back() {
    if IS_TAKEN.swap(false, Ordering::SeqCst) {
        let _ = terminal::disable_raw_mode();
        let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
    }
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(BufWriter::new(io::stdout())))?);
        let screen = Self { terminal, log_level: log::max_level() };
        if io::stderr().is_terminal() {
            log::set_max_level(log::LevelFilter::Off);
        }
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            give_back();
            report(panic);
        }));
        take()?;
        Ok(screen)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        if !IS_TAKEN.load(Ordering::SeqCst) {
            return Err(io::Error::other("a thread panicked"));
        }
        self.terminal.draw(draw).map(drop)
    }

    /// Has the next drawing paint every cell.
    pub fn clear(&mut self) -> io::Result<()> {
        let size = self.terminal.size()?;
        self.terminal.resize(size.into())
    }

    /// Returns once the shell has resumed us.
    pub fn suspend(&mut self) -> io::Result<()> {
        give_back();
        // SAFETY: raise takes no pointers. Unlike kill, it stops this thread before it returns.
        unsafe { libc::raise(libc::SIGSTOP) };
        take()?;
        self.clear()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
        log::set_max_level(self.log_level);
    }
}

/// Keys and changes of size. They are read on a thread of their own, which never returns from a terminal that has gone.
pub fn events() -> io::Result<Receiver<Event>> {
    let (sender, events) = channel(64);
    let read = move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {};
    std::thread::Builder::new().name("keys".into()).spawn(read)?;
    Ok(events)
}
