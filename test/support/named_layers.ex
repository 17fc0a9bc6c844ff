defmodule Rexla.NamedLayers do
  @moduledoc false
  # A struct that is a container. Protocols are consolidated before a test file is loaded.

  @derive {Nx.Container, containers: [:layers], keep: [:name]}
  defstruct [:layers, :name]
end
