//! The state of the driver and of each card, for the doctor.
//!
//! A survey never fails, and leaves no context open that was not open before.

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use crate::card::Card;
use crate::cause::{Cause, Problem};
use crate::library::Installed;
use crate::{Driver, jit};

/// A card counts as taken when others leave less than one part in this many. Guessed.
const SCARCE: u64 = 10;

#[derive(Debug, Default)]
pub struct Survey {
    pub library: Option<PathBuf>,
    /// The driver's own version, such as `550.54.14`.
    pub release: Option<String>,
    /// The version of CUDA that the driver implements.
    pub cuda: Option<(u32, u32)>,
    /// Why the driver cannot be used.
    pub problem: Option<Problem>,
    /// In the order of their ordinals.
    pub cards: Vec<CardSurvey>,
}

#[derive(Debug, Default)]
pub struct CardSurvey {
    pub card: Option<Card>,
    pub free_memory: Option<u64>,
    /// Why the card cannot be used, or only for little.
    pub problem: Option<Problem>,
}

impl Survey {
    /// Runs the driver's compiler, which needs a large stack.
    pub fn take() -> Self {
        let mut survey = Self::default();
        if let Ok(installed) = Installed::find() {
            survey.library = installed.path.clone();
            survey.release = installed.release().map(str::to_owned);
            survey.cuda = installed.cuda();
        }
        match Driver::load() {
            Ok(driver) => {
                let ordinals = 0..driver.device_count();
                survey.cards = ordinals.map(|ordinal| CardSurvey::take(&driver, ordinal)).collect();
            }
            Err(unavailable) => survey.problem = Some(unavailable.problem()),
        }
        survey
    }
}

impl CardSurvey {
    fn take(driver: &Driver, ordinal: usize) -> Self {
        let mut survey = Self::default();
        survey.problem = survey.fill(driver, ordinal).err();
        survey
    }

    fn fill(&mut self, driver: &Driver, ordinal: usize) -> Result<(), Problem> {
        self.card = Some(driver.card(ordinal)?);
        let context = driver.borrow_context(ordinal)?;
        let free = *self.free_memory.insert(context.free_memory()?);
        jit::check(&context)?;
        let total = context.card.total_memory;
        if free + context.reserved.load(Ordering::Relaxed) < total / SCARCE {
            let detail = format!("only {} of its {} MiB are free", free >> 20, total >> 20);
            return Err(Problem::new(Cause::MemoryTaken, detail));
        }
        Ok(())
    }
}
