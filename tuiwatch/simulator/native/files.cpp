// This library gives a simulated trial a private view of the user's files, by standing in for libc's calls.
//
// Whatever the trial writes to /a/b goes to TRIAL/shadow/a/b. A symlink TRIAL/shadow/a/.tuiwatch.b says where the
// user's side of /a/b now is: at the old name after a rename, and nowhere after a deletion. TRIAL/rules has a pattern
// on each line, after "=" for paths that pass through and "+" for those that downloads may add to.
// After "$" comes a variable that every child must have. If it is a list, the child's own entries follow.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace {
using std::string;
// Every wrapped function takes at most six integers or pointers, which x86-64 and ARM64 pass in registers.
using Args = std::array<long, 6>;
using Function = long (*)(long, long, long, long, long, long);
using Listing = std::map<string, dirent64>;
// The flags of open() say what any call means to do with a path. ATTRIBUTES is for chmod and its like.
constexpr int ATTRIBUTES = 1 << 30 | O_WRONLY, NEW = O_CREAT | O_EXCL, CWD = AT_FDCWD;
constexpr long MIB = 1 << 20, COPIED_BYTES = 64 * MIB, HOLE_BYTES = 1 << 16;
constexpr char MARK[] = ".tuiwatch.", NOWHERE[] = "/dev/null/deleted";

long fail(int error, long result = -1) { return errno = error, result; }
long call(Function real, const Args& x) { return real ? real(x[0], x[1], x[2], x[3], x[4], x[5]) : fail(ENOSYS); }
bool starts(const string& text, const string& start) { return text.compare(0, start.size(), start) == 0; }
bool like(const string& path, const string& pattern) { return !fnmatch(pattern.c_str(), path.c_str(), FNM_NOESCAPE); }
string parent(const string& path) { return path.substr(0, path.rfind('/')); }
string mark_of(const string& path) { return parent(path) + "/" + MARK + path.substr(path.rfind('/') + 1); }
int raw_open(const string& path, int flags, int mode = 0600) {
  return syscall(SYS_openat, CWD, path.c_str(), flags | O_CLOEXEC, mode);
}
struct stat status(const string& path) {
  struct stat found {};
  syscall(SYS_newfstatat, CWD, path.c_str(), &found, AT_SYMLINK_NOFOLLOW);
  return found;
}
string target(const string& link) {
  char text[PATH_MAX];
  return string(text, std::max(0L, syscall(SYS_readlinkat, CWD, link.c_str(), text, sizeof text)));
}
string path_of(int file) { return target(file == CWD ? "/proc/self/cwd" : "/proc/self/fd/" + std::to_string(file)); }

struct Trial {
  string library, folder, shadow;
  std::vector<string> rules;
  time_t began;

  Trial() {
    Dl_info self;
    dladdr(MARK, &self);
    library = self.dli_fname, folder = parent(parent(library)), shadow = folder + "/shadow";
    auto found = status(folder + "/rules");
    string text(found.st_size, 0);
    int file = raw_open(folder + "/rules", O_RDONLY);
    std::istringstream lines(read(file, text.data(), text.size()) > 0 ? text : "");
    for (string line; getline(lines, line);) rules.push_back(line);
    close(file), began = found.st_mtime;
  }
  bool has(char kind, const string& path) const {
    auto matches = [&](const string& rule) { return rule[0] == kind && like(path + "/", rule.substr(1)); };
    return std::any_of(rules.begin(), rules.end(), matches);
  }
};
const Trial& trial() {
  static auto* only = new Trial;  // Calls come before constructors and after destructors.
  return *only;
}
string as_seen(const string& path) {
  return starts(path, trial().shadow + "/") ? path.substr(trial().shadow.size()) : path;
}
void make_folders(const string& path) {
  if (!path.empty() && !status(path).st_mode) make_folders(parent(path)), syscall(SYS_mkdirat, CWD, path.c_str(), 0755);
}

std::mutex lock;
[[maybe_unused]] int forks = pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });

// The trial cannot remove a folder of the user's, so each is looked up once. That keeps imports quick.
mode_t users_mode(const string& path) {
  static auto* folders = new std::set<string>;
  if (std::unique_lock held(lock, std::try_to_lock); held && folders->count(path)) return S_IFDIR;
  mode_t mode = status(path).st_mode;
  if (S_ISDIR(mode) && !trial().has('=', path) && !trial().has('+', path))
    if (std::unique_lock held(lock, std::try_to_lock); held) folders->insert(path);
  return mode;
}

// A Place is a path as the trial sees it, with the user's file and the trial's copy that may be behind it.
struct Place {
  string seen, users;
  mode_t users_mode = S_IFDIR, copy_mode = S_IFDIR;
  bool diverted = false;  // The kernel would not find this place by the path that the trial gave.
  int error = 0;

  string copy() const { return trial().shadow + seen; }
  mode_t mode() const { return copy_mode ? copy_mode : users_mode; }
  bool is_download() const {
    if (copy_mode || users != seen || !trial().has('+', seen) || !status(parent(seen)).st_mode) return false;
    return !users_mode || status(seen).st_mtime >= trial().began || is_unfinished();
  }
  bool is_unfinished() const { return like(seen, "*.incomplete") || like(seen, "*.lock") || like(seen, "*.refs"); }
  // A descriptor of a folder must tell which path the trial sees, so a renamed folder is opened in the shadow.
  string actual() const {
    if (S_ISDIR(users_mode) && users == seen) return seen.empty() ? "/" : seen;
    if (S_ISDIR(users_mode)) make_folders(copy());
    return copy_mode || S_ISDIR(users_mode) ? copy() : users_mode || users == seen ? users : copy();
  }
  long point_at(const string& path) const {
    make_folders(parent(copy()));
    syscall(SYS_unlinkat, CWD, mark_of(copy()).c_str(), 0);
    return syscall(SYS_symlinkat, path.c_str(), CWD, mark_of(copy()).c_str());
  }
};

Place find(int folder, const string& path, bool follow) {
  string start = path[0] == '/' ? "" : path_of(folder), rest = as_seen(start.empty() ? path : start + "/" + path);
  bool diverted = starts(start, trial().shadow);
  std::vector<Place> walked(1);
  if (path[0] != '/' && start[0] != '/') return walked[0].error = EBADF, walked[0];
  for (int links = 0; !rest.empty();) {
    size_t slash = std::min(rest.find('/'), rest.size());
    string name = rest.substr(0, slash);
    bool followed = follow || slash < rest.size();
    rest.erase(0, slash + 1);
    if (name.empty()) continue;
    Place above = walked.back(), here{above.seen + "/" + name, above.users + "/" + name, 0, 0};
    if (links > 40) return here.error = ELOOP, here;
    if (!S_ISDIR(above.mode())) return here.error = above.mode() ? ENOTDIR : ENOENT, here;
    if (name == ".." && walked.size() > 1) walked.pop_back();
    if (name == "." || name == "..") continue;
    // The links in /proc name pipes and deleted files, so only the kernel can follow them.
    if (here.seen == "/proc") return here.seen = here.users = "/proc/" + rest, here.users_mode = S_IFREG, here;
    if (above.copy_mode) {
      here.copy_mode = status(here.copy()).st_mode;
      if (string moved = target(mark_of(here.copy())); !moved.empty()) here.users = moved;
    }
    here.users_mode = users_mode(here.users);
    diverted |= here.users != here.seen || (here.copy_mode && !S_ISDIR(here.users_mode));
    // The links in the trial's $TMPDIR stand for what the user has staged in the real one, and must not look like links.
    bool is_staged = S_ISLNK(here.mode()) && above.seen == trial().folder + "/tmp";
    diverted |= is_staged;
    if (S_ISLNK(here.mode()) && (followed || is_staged)) {
      rest = as_seen(target(here.actual())) + (rest.empty() ? "" : "/" + rest), links++;
      if (rest[0] == '/') walked.resize(1);
    } else {
      walked.push_back(here);
    }
  }
  return walked.back().diverted = diverted, walked.back();
}

// A huge file is copied at its two ends only, where formats keep their headers and indexes.
void copy_file(const Place& place, int flags) {
  string draft = trial().folder + "/draft" + std::to_string(syscall(SYS_gettid));
  int from = raw_open(place.users, O_RDONLY);
  int to = raw_open(draft, O_WRONLY | O_CREAT | O_TRUNC, place.users_mode | 0600);
  long size = flags & O_TRUNC ? 0 : status(place.users).st_size;
  string block(std::min(size, MIB), 0);
  for (long at = 0, got; at < size; at += got) {
    if (at >= COPIED_BYTES) at = std::max(at, size - COPIED_BYTES);
    if ((got = pread(from, block.data(), block.size(), at)) <= 0 || pwrite(to, block.data(), got, at) != got) break;
  }
  close(from), close(to);
  syscall(SYS_linkat, CWD, draft.c_str(), CWD, place.copy().c_str(), 0);  // Another process may have been first.
  syscall(SYS_unlinkat, CWD, draft.c_str(), 0);
  if (size > 2 * COPIED_BYTES && flags & O_RDWR) close(raw_open(trial().folder + "/partial", O_CREAT));
}

// This returns the path on which to do what the flags say, after making any copy that it needs.
string prepare(const Place& place, int flags) {
  bool exists = place.mode(), writes = flags & (O_ACCMODE | O_TRUNC) || (flags & O_CREAT && !exists);
  if (!writes || (exists ? (flags & NEW) == NEW : !(flags & O_CREAT))) return place.actual();
  if (trial().has('=', place.seen)) return place.actual();
  // A download never rewrites a finished file, and puts only links and folders among a hub's snapshots.
  bool is_saved = flags & O_ACCMODE && (flags & ATTRIBUTES) != ATTRIBUTES &&
                  (exists ? !place.is_unfinished() : like(place.seen, "*/snapshots/*"));
  if (place.is_download() && !is_saved) return place.actual();
  make_folders(S_ISDIR(place.mode()) ? place.copy() : parent(place.copy()));
  if (!exists || place.copy_mode || S_ISDIR(place.mode())) return place.copy();
  if ((flags & ATTRIBUTES) == ATTRIBUTES && (!S_ISREG(place.mode()) || status(place.users).st_size > MIB))
    return trial().folder + "/ignored";
  if (!S_ISREG(place.mode())) return place.users;
  return copy_file(place, flags), place.copy();
}

long on_path(Function real, Args x, int folder, int index, int flags, long failed = -1) {
  auto path = (const char*)x[index];
  if (!path || !*path) {  // The call is about the descriptor itself.
    bool is_users = (flags & ATTRIBUTES) == ATTRIBUTES && folder != CWD && !trial().has('=', path_of(folder));
    return is_users ? 0 : call(real, x);
  }
  // Allocators read these as they start, when nothing can be allocated.
  if (!strncmp(path, "/sys/", 5) || !strncmp(path, "/proc/", 6) || strstr(path, "/etc/malloc.conf"))
    return call(real, x);
  int before = errno;
  Place place = find(folder, path, !(flags & O_NOFOLLOW) && (flags & NEW) != NEW);
  if (place.error) return fail(place.error, failed);
  string actual = prepare(place, flags);
  if (place.diverted || starts(actual, trial().folder)) x[index] = (long)actual.c_str();
  return errno = before, call(real, x);
}

Listing entries(const string& folder) {
  Listing found;
  alignas(dirent64) char block[8192 + sizeof(dirent64)];
  int file = raw_open(folder + "/", O_RDONLY | O_DIRECTORY);
  for (long size; (size = syscall(SYS_getdents64, file, block, 8192)) > 0;)
    for (long at = 0; at < size; at += ((dirent64*)(block + at))->d_reclen)
      found[((dirent64*)(block + at))->d_name] = *(dirent64*)(block + at);
  return close(file), found;
}

Listing listing(const Place& folder) {
  Listing found = entries(folder.users), copies = entries(folder.copy());
  for (auto& [name, entry] : copies) {
    if (!starts(name, MARK)) continue;
    string marked = name.substr(strlen(MARK)), users = target(folder.copy() + "/" + name);
    found.erase(marked);
    if (mode_t mode = status(users).st_mode) {
      auto& moved = found[marked] = entry;
      moved.d_type = IFTODT(mode), strcpy(moved.d_name, marked.c_str());
    }
  }
  for (auto& [name, entry] : copies)
    if (!starts(name, MARK)) found[name] = entry;
  return found;
}

struct Reading {
  bool merged;
  Listing left;
  Listing::node_type current;
};
auto& readings() {
  static auto* all = new std::map<long, Reading>;
  return *all;
}

long read_folder(Function real, const Args& x) {
  int before = errno;
  std::unique_lock held(lock);
  auto [at, is_new] = readings().try_emplace(x[0]);
  held.unlock();
  Reading& reading = at->second;
  if (is_new) {
    Place folder = find(dirfd((DIR*)x[0]), ".", true);
    if ((reading.merged = folder.copy_mode)) reading.left = listing(folder);
  }
  errno = before;
  if (!reading.merged) {
    auto entry = (dirent64*)call(real, x);
    if (entry && entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN;  // The caller then asks lstat, which knows better.
    return (long)entry;
  }
  return reading.left.empty() ? 0 : (long)&(reading.current = reading.left.extract(reading.left.begin())).mapped();
}

long forget_folder(Function real, const Args& x) {
  lock.lock(), readings().erase(x[0]), lock.unlock();
  return call(real, x);
}

long erase(const Place& place, bool is_folder) {
  if (place.error || !place.mode()) return fail(place.error ? place.error : ENOENT);
  if (trial().has('=', place.seen) || place.is_download())
    return syscall(SYS_unlinkat, CWD, place.seen.c_str(), is_folder ? AT_REMOVEDIR : 0);
  if (S_ISDIR(place.mode()) != is_folder) return fail(is_folder ? ENOTDIR : EISDIR);
  if (is_folder) {
    for (auto& each : listing(place))
      if (each.first != "." && each.first != "..") return fail(ENOTEMPTY);
    for (auto& each : entries(place.copy())) syscall(SYS_unlinkat, CWD, (place.copy() + "/" + each.first).c_str(), 0);
  }
  if (place.users_mode && place.point_at(NOWHERE)) return -1;
  return place.copy_mode ? syscall(SYS_unlinkat, CWD, place.copy().c_str(), is_folder ? AT_REMOVEDIR : 0) : 0;
}

Place name_at(long folder, long path) {
  return *(char*)path ? find(folder, (char*)path, false) : Place{"", "", 0, 0, false, ENOENT};
}

// This renames or links. The user's side is never copied, however large: a mark at the new name points to it.
long give_name(const Place& from, const Place& to, bool moves, bool replaces) {
  static auto move = (int (*)(const char*, const char*))dlsym(RTLD_NEXT, "rename");
  auto give = [&](const string& old, const string& name) -> long {
    return moves ? move(old.c_str(), name.c_str())
                 : syscall(SYS_linkat, CWD, old.c_str(), CWD, name.c_str(), starts(old, "/proc/") ? AT_SYMLINK_FOLLOW : 0);
  };
  if (from.error || to.error || !from.mode()) return fail(from.error ? from.error : to.error ? to.error : ENOENT);
  if (to.mode() && !replaces) return fail(EEXIST);
  if (from.seen == to.seen) return 0;
  if (starts(to.seen, from.seen + "/")) return fail(EINVAL);
  if (from.is_download() && to.is_download() && !S_ISDIR(from.mode())) return give(from.seen, to.seen);
  bool is_users = from.users_mode && !trial().has('=', from.seen);
  if (trial().has('=', to.seen)) {
    if (is_users && !S_ISREG(from.mode())) return fail(EXDEV);
    return give(prepare(from, O_WRONLY), to.seen) ? -1 : is_users && moves ? from.point_at(NOWHERE) : 0;
  }
  if (to.mode() && (S_ISDIR(to.mode()) || S_ISDIR(from.mode())) && erase(to, S_ISDIR(from.mode()))) return -1;
  make_folders(parent(to.copy()));
  if (from.copy_mode || !is_users) {
    if (give(from.copy_mode ? from.copy() : from.seen, to.copy())) return -1;
  } else {
    syscall(SYS_unlinkat, CWD, to.copy().c_str(), 0);
  }
  if ((is_users || to.users_mode) && to.point_at(is_users ? from.users : NOWHERE)) return -1;
  return is_users && moves ? from.point_at(NOWHERE) : 0;
}

long make_temporary(Function real, Args x, long failed = -1) {
  auto pattern = (char*)x[0];
  Place place = name_at(CWD, x[0]);
  if (place.error) return fail(place.error, failed);
  string actual = prepare(place, NEW);
  x[0] = (long)actual.data();
  long result = call(real, x), length = actual.size() - parent(actual).size() - 1;
  strcpy(pattern + strlen(pattern) - length, actual.c_str() + actual.size() - length);
  return result == x[0] ? (long)pattern : result;
}

long unshadowed(long path) { return path ? (long)strcpy((char*)path, as_seen((char*)path).c_str()) : 0; }

// A child keeps the view, the simulated GPU and the hook, even if it is given an environment of its own.
long execute(Function real, Args x, int program, int index) {
  std::map<string, string> kept;
  for (auto& rule : trial().rules)
    if (rule[0] == '$') kept[rule.substr(1, rule.find('='))] = rule.substr(rule.find('=') + 1);
  std::vector<const char*> variables;
  for (auto each = (char**)x[index]; each && *each; each++) {
    const char* equals = strchr(*each, '=');
    auto ours = equals ? kept.find(string((const char*)*each, equals + 1)) : kept.end();
    bool is_list = ours != kept.end() && (like(ours->first, "*PATH=") || ours->first == "LD_PRELOAD=");
    if (ours == kept.end()) variables.push_back(*each);
    else if (is_list && equals[1]) ours->second = starts(equals + 1, ours->second) ? equals + 1 : ours->second + ":" + (equals + 1);
  }
  for (auto& [name, value] : kept) variables.push_back((value = name + value).c_str());
  variables.push_back(nullptr);
  x[index] = (long)variables.data();
  return strchr((char*)x[program], '/') ? on_path(real, x, CWD, program, 0) : call(real, x);
}

// Blocks of zeros become holes, so a checkpoint of made-up weights takes next to no disk.
long write_sparsely(Function real, int file, const char* data, long size) {
  struct stat found;
  bool is_own = size >= HOLE_BYTES && !syscall(SYS_fstat, file, &found) && S_ISREG(found.st_mode) &&
                starts(path_of(file), trial().folder);
  auto put = [&](long from, long bytes) { return call(real, {file, long(data + from), bytes}); };
  if (!is_own) return put(0, size);
  long at = fcntl(file, F_GETFL) & O_APPEND ? found.st_size : lseek(file, 0, SEEK_CUR), done = 0;
  while (done < size) {
    long zeros = 0;
    for (auto block = data + done; done + zeros + HOLE_BYTES <= size; block += HOLE_BYTES, zeros += HOLE_BYTES)
      if (*block || memcmp(block, block + 1, HOLE_BYTES - 1)) break;
    long start = at + done, end = start + zeros;
    int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    bool is_hole = zeros && (start >= found.st_size || !fallocate(file, punch, start, zeros)) &&
                   (end <= found.st_size || !ftruncate(file, end)) && lseek(file, end, SEEK_SET) == end;
    long written = is_hole ? zeros : put(done, zeros ? zeros : std::min(size - done, HOLE_BYTES));
    if (written <= 0) return done ? done : written;
    done += written;
  }
  return done;
}

long write_parts(Function real, const Args& x) {
  auto parts = (iovec*)x[1];
  // C++ streams write their small buffer and then the data in one call, and go on after a short write.
  if (int(x[2]) != 2 || parts[1].iov_len < HOLE_BYTES || !starts(path_of(x[0]), trial().folder)) return call(real, x);
  long head = write(x[0], parts[0].iov_base, parts[0].iov_len);
  return head < (long)parts[0].iov_len ? head : head + std::max(0L, write(x[0], parts[1].iov_base, parts[1].iov_len));
}

const char* library_path(const char* path) {
  static thread_local char actual[PATH_MAX];
  Place place = path && strchr(path, '/') ? find(CWD, path, true) : Place{};
  return place.diverted ? strncpy(actual, place.actual().c_str(), PATH_MAX - 1) : path;
}

int stream_flags(long text) {
  auto mode = (const char*)text;
  int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT : 0;
  return flags | (strchr(mode, '+') ? O_RDWR : flags ? O_WRONLY : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
}
int link_flags(long flags) { return flags & AT_SYMLINK_NOFOLLOW ? O_NOFOLLOW : 0; }
}  // namespace

#define WRAP(name, result)                                                    \
  extern "C" long wrap_##name(long, long, long, long, long, long) asm(#name); \
  long wrap_##name(long a, long b, long c, long d, long e, long f) {          \
    [[maybe_unused]] static auto real = (Function)dlsym(RTLD_NEXT, #name);    \
    [[maybe_unused]] Args x{a, b, c, d, e, f};                                \
    return result;                                                            \
  }
#define WRAP64(name, result) WRAP(name, result) WRAP(name##64, result)
#define PATH(...) on_path(real, x, CWD, __VA_ARGS__)
#define AT(flags) on_path(real, x, a, 1, flags)
#define WITH_LINKS(name, flags) WRAP(name, PATH(0, flags)) WRAP(l##name, PATH(0, flags | O_NOFOLLOW))
#define ON_DESCRIPTOR(name) WRAP(name, trial().has('=', path_of(a)) ? call(real, x) : 0)

WRAP64(open, PATH(0, b))
WRAP(__open_2, PATH(0, b))
WRAP(__open64_2, PATH(0, b))
WRAP64(openat, AT(c))
WRAP(__openat_2, AT(c))
WRAP(__openat64_2, AT(c))
WRAP64(creat, PATH(0, O_WRONLY | O_CREAT | O_TRUNC))
WRAP64(fopen, PATH(0, stream_flags(b), 0))
WRAP64(freopen, PATH(0, stream_flags(b), 0))
WRAP64(truncate, PATH(0, O_WRONLY))
WRAP(write, write_sparsely(real, a, (char*)b, c))
WRAP(writev, write_parts(real, x))

WITH_LINKS(stat, 0)
WITH_LINKS(stat64, 0)
WRAP64(__xstat, PATH(1, 0))
WRAP64(__lxstat, PATH(1, O_NOFOLLOW))
WRAP64(fstatat, AT(link_flags(d)))
WRAP64(__fxstatat, on_path(real, x, b, 2, link_flags(e)))
WRAP(statx, AT(link_flags(c)))
WRAP64(statfs, PATH(0, 0))
WRAP64(statvfs, PATH(0, 0))
WRAP(access, PATH(0, 0))
WRAP(eaccess, PATH(0, 0))
WRAP(euidaccess, PATH(0, 0))
WRAP(faccessat, AT(link_flags(d)))
WRAP(readlink, PATH(0, O_NOFOLLOW))
WRAP(readlinkat, AT(O_NOFOLLOW))
WITH_LINKS(getxattr, 0)
WITH_LINKS(listxattr, 0)
WRAP(chdir, PATH(0, 0))
WRAP(getcwd, unshadowed(call(real, x)))
WRAP(canonicalize_file_name, unshadowed(PATH(0, 0, 0)))
// Before glibc 2.36, dlsym finds an old realpath that cannot allocate its result.
WRAP(realpath, b ? unshadowed(PATH(0, 0, 0)) : wrap_canonicalize_file_name(a, 0, 0, 0, 0, 0))
WRAP(__realpath_chk, unshadowed(PATH(0, 0, 0)))
WRAP(opendir, PATH(0, 0, 0))
WRAP64(readdir, read_folder(real, x))
WRAP(rewinddir, forget_folder(real, x))
WRAP(closedir, forget_folder(real, x))

WITH_LINKS(chmod, ATTRIBUTES)
WITH_LINKS(chown, ATTRIBUTES)
WITH_LINKS(utimes, ATTRIBUTES)
WITH_LINKS(setxattr, ATTRIBUTES)
WITH_LINKS(removexattr, ATTRIBUTES)
WRAP(utime, PATH(0, ATTRIBUTES))
WRAP(fchmodat, AT(ATTRIBUTES | link_flags(d)))
WRAP(fchownat, AT(ATTRIBUTES | link_flags(e)))
WRAP(utimensat, AT(ATTRIBUTES | link_flags(d)))
ON_DESCRIPTOR(fchmod)
ON_DESCRIPTOR(fchown)
ON_DESCRIPTOR(futimens)
ON_DESCRIPTOR(fsetxattr)

WRAP(mkdir, PATH(0, NEW))
WRAP(mkdirat, AT(NEW))
WRAP(mkfifo, PATH(0, NEW))
WRAP(symlink, PATH(1, NEW))
WRAP(symlinkat, on_path(real, x, b, 2, NEW))
WRAP64(mkstemp, make_temporary(real, x))
WRAP64(mkostemp, make_temporary(real, x))
WRAP64(mkstemps, make_temporary(real, x))
WRAP64(tmpfile, (long)fdopen(raw_open(trial().folder, O_TMPFILE | O_RDWR), "w+"))
WRAP(mkdtemp, make_temporary(real, x, 0))
WRAP(unlink, erase(name_at(CWD, a), false))
WRAP(rmdir, erase(name_at(CWD, a), true))
WRAP(unlinkat, erase(name_at(a, b), c & AT_REMOVEDIR))
WRAP(remove, erase(name_at(CWD, a), S_ISDIR(name_at(CWD, a).mode())))
WRAP(rename, give_name(name_at(CWD, a), name_at(CWD, b), true, true))
WRAP(renameat, give_name(name_at(a, b), name_at(c, d), true, true))
WRAP(renameat2, unsigned(e) > 1 ? fail(EINVAL) : give_name(name_at(a, b), name_at(c, d), true, !int(e)))
WRAP(link, give_name(name_at(CWD, a), name_at(CWD, b), false, false))
WRAP(linkat, give_name(name_at(a, b), name_at(c, d), false, false))

WRAP(execve, execute(real, x, 0, 2))
WRAP(execv, wrap_execve(a, b, (long)environ, 0, 0, 0))
WRAP(execvpe, execute(real, x, 0, 2))
WRAP(execvp, wrap_execvpe(a, b, (long)environ, 0, 0, 0))
WRAP(posix_spawn, execute(real, x, 1, 5))
WRAP(posix_spawnp, execute(real, x, 1, 5))

// The loader searches the run path of whoever called it, so this must jump to it and leave no frame of its own.
extern "C" __attribute__((optimize("O2"))) void* dlopen(const char* path, int flags) noexcept {
  static auto real = (void* (*)(const char*, int) noexcept)dlsym(RTLD_NEXT, "dlopen");
  return real(library_path(path), flags);
}
