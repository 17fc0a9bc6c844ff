defmodule Rexla.CustomCall.Source do
  @moduledoc false
  # Where the code of a custom call came from. A graph holds the code itself, so only the caches of
  # traced functions can go stale, and a file that has changed is treated like a replaced module.

  alias Rexla.{Cache, ControlWord}

  # A file's times have whole seconds, or even ones. Until they are older, it can change unseen.
  @unsettled_seconds 2

  @type t :: :inline | {Path.t(), digest :: binary()}

  @spec read!(Rexla.CustomCall.Spec.code()) :: {binary(), t()}
  def read!({:file, path}) do
    path = Path.expand(path)

    case File.read(path) do
      {:ok, code} -> {code, {path, :erlang.md5(code)}}
      {:error, why} -> raise ArgumentError, "cannot read #{path}: #{:file.format_error(why)}"
    end
  end

  def read!(code), do: {code, :inline}

  @doc "What `fetch` finds in the caches, once none of the files among its `:sources` has changed."
  @spec fresh((-> compiled)) :: compiled when compiled: %{:sources => [t()], any() => any()}
  def fresh(fetch) do
    compiled = fetch.()

    if Enum.all?(compiled.sources, &unchanged?/1) do
      compiled
    else
      Cache.evict_traced()
      ControlWord.count()
      fresh(fetch)
    end
  end

  defp unchanged?(:inline), do: true

  defp unchanged?({path, known}) do
    now = System.os_time(:second)

    case :file.read_file_info(path, [:raw, time: :posix]) do
      {:ok, info} -> digest(path, File.Stat.from_record(info), now) == known
      {:error, _} -> false
    end
  end

  defp digest(path, %File.Stat{inode: inode, size: size, mtime: mtime, ctime: ctime}, now) do
    read = fn -> with {:ok, code} <- File.read(path), do: :erlang.md5(code) end
    key = Cache.traced(Rexla.CodeVersion.current(), {__MODULE__, path, inode, size, mtime, ctime})

    if now - max(mtime, ctime) > @unsettled_seconds,
      do: Cache.fetch(:rexla_eager, key, read),
      else: read.()
  end
end
