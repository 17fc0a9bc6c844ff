defmodule Rexla.CustomBlock do
  @moduledoc false
  # A block whose custom call is a function's answer. It is here because protocols are consolidated
  # before tests load.

  defstruct [:answer]

  defimpl Rexla.CustomCall do
    def call(%{answer: nil}, _out, _args, _client), do: :skip
    def call(%{answer: answer}, out, args, client), do: answer.(out, args, client)
  end
end
