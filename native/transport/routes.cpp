#include "routes.h"

#include <algorithm>

namespace gpupath::transport {
namespace {

// After this many source ports that show nothing new, one of two ways is missed once in 2,000.
constexpr int kTries = 11;
constexpr int kDialsAtOnce = 4;
constexpr int kMostDials = 16;
constexpr int kMostUnknownPaths = 8;
constexpr int kMostPaths = 32;  // These four are for each lane.
constexpr Duration kGiveUpOnPath = 10s;

}  // namespace

Routes::Routes(Local& local, const Card& peer, PeerView& view, std::function<void(Path&)> lose)
    : card(peer), local_(local), view_(view), lose_(std::move(lose)) {}

// The two ranks' own NICs are paired, and then those that follow them.
void Routes::lay_lanes() {
  const Card& ours = local_.card;
  if (card.host == ours.host && local_.settings.shares_memory) {
    searches_.push_back({Lane{}, false, 0});
    return;
  }
  for (size_t from = 0; from < ours.nic_count; ++from) {
    for (size_t to = 0; to < card.nic_count; ++to) {
      const Lane lane{(ours.own_nic + from) % ours.nic_count, (card.own_nic + to) % card.nic_count};
      searches_.push_back(
          {lane, from % card.nic_count != to && to % ours.nic_count != from, kTries});
    }
  }
}

bool Routes::tick(Moment now, Need need) {
  if (is_gone) return false;
  if (searches_.empty() && need != Need::kNone) lay_lanes();
  collect_dials(now);
  watch_paths(now);
  const bool is_cut_off = need != Need::kNone && std::ranges::none_of(paths, &Path::is_usable);
  cut_off_at_ = is_cut_off ? cut_off_at_.value_or(now) : std::optional<Moment>();
  for (Search& search : searches_) {
    prune(search);
    if (need != Need::kNone) dial(search, now, need, is_cut_off);
  }
  return is_cut_off || !dials_.empty() || !std::ranges::all_of(paths, &Path::is_idle);
}

Routes::Search& Routes::search_of(Lane lane) {
  return *std::ranges::find(searches_, lane, &Search::lane);
}

int Routes::count_live(Lane lane, std::optional<Way> way) const {
  return static_cast<int>(std::ranges::count_if(paths, [&](const Path& path) {
    return path.lane == lane && path.is_open() && !path.is_silent &&
           path.way == way.value_or(path.way);
  }));
}

// Routers limit their answers, so beside two named ways an unnamed path is likely a copy of one.
int Routes::paths_wanted(Lane lane, Way way) const {
  if (way != kUnknownWay) return 1;
  return count_live(lane) - count_live(lane, kUnknownWay) >= 2 ? 0 : kMostUnknownPaths;
}

void Routes::collect_dials(Moment now) {
  for (Dial& each : dials_) {
    each.tick(now);
    if (!each.is_over) continue;
    Search& search = search_of(each.lane);
    search.has_tried = true;
    if (each.stream) adopt(each, search);
    if (each.failure.empty()) continue;
    search.failure = each.failure;
    search.was_refused = each.was_refused;
    // On a lane that never worked, the address may be another host's, as a bridge's is.
    is_gone |= each.was_refused &&
               (!search.ways.empty() || std::ranges::all_of(searches_, &Search::was_refused));
  }
  dials_.remove_if([](const Dial& each) { return each.is_over; });
}

void Routes::adopt(Dial& dial, Search& search) {
  const bool is_new = search.ways.insert(dial.way).second;
  if (dial.way == kOnlyWay) {
    search.tries_left = 0;
  } else if (is_new && dial.way != kUnknownWay && !search.lost_at) {
    search.tries_left = kTries;
  }
  search.was_refused = false;
  paths.emplace_back(local_, view_, dial.id, dial.lane, dial.way, std::move(dial.stream));
  // A plan lists every way, so there is no need to look for more.
  const auto is_live = [&](Way way) { return count_live(search.lane, way) > 0; };
  if (!planned_ways.empty() && std::ranges::all_of(planned_ways, is_live)) search.tries_left = 0;
  view_.changed();
}

void Routes::watch_paths(Moment now) {
  bool has_lost = false;
  for (Path& path : paths) {
    if (path.waited(now) > kGiveUpOnPath && path.is_silent) path.close();
    const bool falls_silent = path.is_open() && !path.is_silent && path.is_overdue(now);
    if (!falls_silent && path.is_open()) continue;
    if (falls_silent || path.has_failed) {
      search_of(path.lane).lost_at = now;
      ++local_.counters.lost_paths;
    }
    // A doubted path's silence is no news to the others, which were asked at the same time.
    has_lost |= falls_silent && path.is_usable();
    path.is_silent = true;
    lose_(path);
  }
  paths.remove_if([](const Path& path) { return !path.is_open(); });
  // Others may share the link that failed. To find that out one by one would take too long.
  if (has_lost) std::ranges::for_each(paths, &Path::doubt);
  local_.suspects_a_fault |= has_lost;
}

// The oldest go first, so that a way which has healed is drawn again.
void Routes::prune(const Search& search) {
  auto count = std::ranges::count(paths, search.lane, &Path::lane);
  for (Path& path : paths) {
    if (count < 2) return;
    if (path.lane != search.lane) continue;
    const int enough = paths_wanted(search.lane, path.way);
    const bool is_spare = path.is_idle() && count_live(search.lane, path.way) > enough;
    if (is_spare || (count > kMostPaths && (path.is_silent || path.is_idle()))) {
      path.close();
      --count;
    }
  }
}

bool Routes::lacks_a_way(const Search& search) const {
  if (count_live(search.lane) == 0) return true;
  if (search.ways.contains(kOnlyWay)) return false;
  const auto is_lacking = [&](Way way) {
    return way != kUnknownWay && count_live(search.lane, way) == 0;
  };
  // Nothing tells whether a lost unnamed path has been replaced. And where routers do answer, more
  // knocks will find names to take the unnamed ones' place.
  const bool has_unnamed = count_live(search.lane, kUnknownWay) > 0;
  return (has_unnamed && (search.lost_at || search.ways.size() > 1)) ||
         std::ranges::any_of(search.ways, is_lacking) ||
         std::ranges::any_of(planned_ways, is_lacking);
}

void Routes::dial(Search& search, Moment now, Need need, bool is_cut_off) {
  const auto dialling = static_cast<int>(std::ranges::count(dials_, search.lane, &Dial::lane));
  const Duration cut_off_for = this->cut_off_for(now);
  const bool is_first = &search == &searches_.front();
  if (search.is_last_resort ? cut_off_for < 300ms
                            : !is_first && need != Need::kAllPaths && cut_off_for < 100ms) {
    return;
  }

  const int at_once = search.ways.contains(kOnlyWay) ? 1 : kDialsAtOnce;
  int count = 0;
  if (!search.has_tried && cut_off_for < 100ms) {
    count = 1 - dialling;  // It may show that there is only one way.
  } else if (is_cut_off) {
    if (now < search.next_at && search.next_at < now + std::max<Duration>(cut_off_for, 100ms))
      return;
    count = at_once;
    search.next_at = now + std::clamp<Duration>(cut_off_for / 8, 100ms, 1s);
  } else if (need == Need::kAllPaths && search.tries_left > 0) {
    count = std::clamp(kDialsAtOnce - dialling, 0, search.tries_left);
    search.tries_left -= count;
  } else if (need == Need::kAllPaths && now >= search.next_at && lacks_a_way(search)) {
    count = (at_once + 1) / 2;
    const Duration since_loss = search.lost_at ? now - *search.lost_at : 8s;
    search.next_at = now + std::clamp<Duration>(since_loss / 8, 250ms, 5s);
  }

  const Lane lane = search.lane;
  const auto is_wanted = [this, lane](Way way) {
    return std::ranges::none_of(paths, [&](const Path& path) {
      return path.lane == lane && path.is_usable() &&
             (way == kUnknownWay ? paths_wanted(lane, way) == 0 : path.way == way);
    });
  };
  for (count = std::min(count, kMostDials - dialling); count > 0; --count) {
    dials_.emplace_back(local_, card, lane, is_wanted);
  }
}

std::vector<WayReport> Routes::report() const {
  std::vector<WayReport> ways;
  for (const Search& search : searches_) {
    for (const Way way : search.ways)
      ways.push_back({search.lane, way, count_live(search.lane, way)});
  }
  return ways;
}

std::string Routes::describe() const {
  if (searches_.empty()) return "it is on another host, and one of the two has no NIC";
  std::string text;
  for (const Search& search : searches_) {
    if (search.is_last_resort) continue;
    if (search.lane.is_in_memory()) return "over shared memory";
    text += (text.empty() ? "from " : "; from ") +
            dotted(local_.card.nics[search.lane.from].address) + " to " +
            dotted(card.nics[search.lane.to].address);
    for (const char* word = " by way of "; const Way way : search.ways) {
      if (way != kUnknownWay && way != kOnlyWay) text += std::exchange(word, " and ") + dotted(way);
    }
    if (count_live(search.lane) == 0)
      text += ": " + (search.failure.empty() ? "silent" : search.failure);
  }
  return text;
}

}  // namespace gpupath::transport
