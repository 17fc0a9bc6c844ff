//! Rexla's three program forms.
