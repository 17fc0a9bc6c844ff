defmodule Rexla.Build.Sources do
  @moduledoc false
  # What the native library is made from. Paths are relative to the project's root.

  @doc "The files and folders that cargo needs. The simulator is not among them."
  @spec paths() :: [Path.t()]
  def paths do
    # rexla-dev only serves tests, but cargo reads it, as other crates name it.
    crates = Path.wildcard("native/*/{Cargo.toml,build.rs,src}")
    ~w(Cargo.toml Cargo.lock .cargo/config.toml) ++ Enum.reject(crates, &(&1 =~ "native/sim/"))
  end

  @doc "The files at or under `paths`, in order."
  @spec files([Path.t()]) :: [Path.t()]
  def files(paths) do
    paths
    |> Enum.flat_map(&[&1 | Path.wildcard(&1 <> "/**")])
    |> Enum.filter(&File.regular?/1)
    |> Enum.sort()
  end

  @doc "A value that changes with any source."
  @spec digest() :: String.t()
  def digest, do: checksum(for file <- files(paths()), do: [file, 0, File.read!(file), 0])

  @doc "Tells edits and damage. It is no signature, and needs no `:crypto`."
  @spec checksum(iodata()) :: String.t()
  def checksum(data), do: data |> :erlang.md5() |> Base.encode16(case: :lower)
end
