defprotocol Rexla.CustomCall do
  @moduledoc false
  # Lets an implementation of `EXLA.CustomCall` compile after the rename. A block for which it
  # returns `:skip` runs its default body, and one for which it names a native handler is refused.

  @fallback_to_any true

  @spec call(t(), term(), [term()], Rexla.Client.t()) :: :skip | {:ok, struct()}
  def call(block, out, args, client)
end

defimpl Rexla.CustomCall, for: Any do
  @spec call(term(), term(), [term()], Rexla.Client.t()) :: :skip
  def call(_block, _out, _args, _client), do: :skip
end

defmodule Rexla.CustomCall.Spec do
  @moduledoc false
  # What an implementation of `Rexla.CustomCall` returns to name a native handler.

  defstruct [:call_target_name, :attributes, :operand_element_types]
end
