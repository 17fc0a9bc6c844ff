//! Every public function against independent references, and against itself on several lanes.

mod accuracy;
mod catalogue;
mod exhaustive;
mod lanes;
mod runs;
mod special_values;
