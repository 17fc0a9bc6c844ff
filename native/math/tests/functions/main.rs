//! Every public function against independent references, and against itself on several lanes.

mod accuracy;
mod catalogue;
mod lanes;
mod special_values;
